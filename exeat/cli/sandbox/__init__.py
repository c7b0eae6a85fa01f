"""`exeat sandbox …`. All but `serve` ask the manager through the Python API."""
