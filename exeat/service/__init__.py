"""The HTTP service behind `exeat broker` and `exeat console`."""
