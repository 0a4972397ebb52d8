"""Low-rank adaptation: the creator, what it makes of each weight, and its files."""

from jaxvars.creators._lora.creator import LoRA
from jaxvars.creators._lora.merging import check_merged

__all__ = ["LoRA", "check_merged"]
