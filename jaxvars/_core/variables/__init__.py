"""Handles, and the declarations and scopes that make them."""
