"""Processes on this machine, for workers and servers."""
