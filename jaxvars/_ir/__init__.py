"""Reading, analysing and rebuilding JAX's traces. Nothing here knows about variables."""
