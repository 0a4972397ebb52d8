"""What each kind of run gives the training that all share: its data, its task and its start."""
