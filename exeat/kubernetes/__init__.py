"""Governed pods: what is added to one, what is refused, and the programs that run in it."""
