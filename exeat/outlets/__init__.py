"""Sending the audit log to other systems."""
