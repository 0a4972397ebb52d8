"""From people's files to arrays: reading them, and the preprocessing that a run learns."""
