"""Low-rank adaptation: the creator, what it makes of each weight, and its files."""

from jaxvars.creators._lora.creator import LoRA

__all__ = ["LoRA"]
