"""The one way in which a benchmark fails."""


class BenchError(Exception):
    """A run can't be trusted, so it gives no figure. A missed target is not an error."""
