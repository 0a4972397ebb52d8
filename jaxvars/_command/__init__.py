"""The `jaxvars` command: its config, its data, its tasks and its run folders."""
