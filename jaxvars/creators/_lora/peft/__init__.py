"""The folder in which Hugging Face's PEFT keeps an adapter."""

from jaxvars.creators._lora.peft.folder import folder_of
from jaxvars.creators._lora.peft.plan import PeftPlan
from jaxvars.creators._lora.peft.writing import write

__all__ = ["PeftPlan", "folder_of", "write"]
