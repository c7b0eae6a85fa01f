"""An index derived from the archive, and the questions that auditors ask of it."""
