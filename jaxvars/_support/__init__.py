"""Helpers that know nothing of variables: errors, pytrees, dtypes, processes and files."""
