"""The unpadded path: the same gradient from fewer tokens."""
