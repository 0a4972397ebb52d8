"""Mirrored replicas: strategies, per-replica values, and the checks that keep copies equal."""
