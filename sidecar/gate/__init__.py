"""The gate: every rule, swap, charge and record. It imports no engine."""
