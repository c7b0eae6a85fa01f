"""The stores of one machine: the SQLite files that local sidecars use too."""
