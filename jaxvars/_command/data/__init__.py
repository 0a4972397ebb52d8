"""The data that a config names: where it comes from, and how it is split and prepared."""
