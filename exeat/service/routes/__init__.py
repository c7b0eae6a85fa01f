"""Every module here is loaded, and its routes, chores and lifespans are served."""
