"""What isolates a command, so that the sidecar is its only way out."""
