"""The Python API of lasting sandboxes. It imports little, so that a harness starts quickly."""
