"""Keeping the log provable: its archive, bundles, checkpoints and retention."""
