"""The manager's REST API: who may do what, and the process that serves it."""
