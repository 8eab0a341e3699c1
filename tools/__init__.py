"""Helpers of the nox sessions. Not part of the package."""
