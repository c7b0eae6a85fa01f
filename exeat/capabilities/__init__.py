"""Capabilities: named sets of rules, such as `github-read` and `pypi`."""
