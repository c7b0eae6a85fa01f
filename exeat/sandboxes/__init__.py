"""Lasting sandboxes, which outlive a command and an agent. See `docs/lasting-internals.md`."""
