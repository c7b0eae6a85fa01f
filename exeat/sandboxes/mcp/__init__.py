"""Lasting sandboxes as MCP tools, for one agent."""
