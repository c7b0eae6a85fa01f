"""The stores of a fleet: PostgreSQL is the record, and Redis holds the working copy."""
