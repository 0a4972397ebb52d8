"""The `jaxvars train` command: config, data, loop and run folder."""
