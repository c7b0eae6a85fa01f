"""The kinds of credential beyond the static token: one class a file, found through `catalogue`."""
