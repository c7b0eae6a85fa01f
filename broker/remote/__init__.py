"""The broker of a fleet, as a sidecar sees it."""
