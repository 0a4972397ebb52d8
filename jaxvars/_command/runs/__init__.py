"""Whole runs: their devices and folders, training from a config, and using the result."""
