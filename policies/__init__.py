"""What may leave: canonical hosts and paths, grants, the built-in Rego and its evaluator."""
