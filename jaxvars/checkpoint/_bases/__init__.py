"""Bases: frozen arrays that are stored once, beside the checkpoints that have them."""

from jaxvars.checkpoint._bases.digests import frozen_digests
from jaxvars.checkpoint._bases.folder import Bases

__all__ = ["Bases", "frozen_digests"]
