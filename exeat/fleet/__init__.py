"""Joining a fleet: what a sidecar takes from the broker, and what the broker keeps for it."""
