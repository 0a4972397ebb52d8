"""The training loop and what it is given. It knows nothing of configs or data files."""
