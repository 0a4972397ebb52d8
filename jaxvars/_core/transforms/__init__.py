"""Transformations of functions that use variables."""
