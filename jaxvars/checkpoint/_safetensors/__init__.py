"""Reading and writing safetensors: one file, or an index of several."""

from jaxvars.checkpoint._safetensors.locating import SUFFIX, find_file
from jaxvars.checkpoint._safetensors.source import SafetensorsSource, read_metadata
from jaxvars.checkpoint._safetensors.writing import save

__all__ = ["SUFFIX", "SafetensorsSource", "find_file", "read_metadata", "save"]
