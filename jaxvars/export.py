"""Saving inference functions with their weights, to run without the model's code."""

from jaxvars._export.instances import Export
from jaxvars._export.loading import load
from jaxvars._export.saving import save

__all__ = ["Export", "load", "save"]
