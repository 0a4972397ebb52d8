"""Asynchronous training: variables on parameter servers, and workers that do not wait."""
