"""The config of a run: its keys, how it is read, and the user functions that it names."""
