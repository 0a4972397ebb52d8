"""Frames, which hold the values that running code sees, and staging, which nests them."""
