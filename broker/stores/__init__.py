"""Where a broker keeps what it knows: embedded files, or Redis and PostgreSQL."""
