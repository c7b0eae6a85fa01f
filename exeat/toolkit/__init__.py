"""The tools of `exeat policy`."""
