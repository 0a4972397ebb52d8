"""Helpers that know nothing of variables: errors, pytrees, dtypes, processes, collectives, files."""
