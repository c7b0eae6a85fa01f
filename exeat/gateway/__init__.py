"""Gateway mode: one listener for many sandboxes, each known by its proxy credential."""
