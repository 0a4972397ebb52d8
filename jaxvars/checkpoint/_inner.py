"""All that the packages above may use of checkpoints, besides the public names."""

from jaxvars.checkpoint._bases import Bases
from jaxvars.checkpoint._filling import Filling
from jaxvars.checkpoint._format import MANIFEST, Entry, writable_path
from jaxvars.checkpoint._manager import RunManager
from jaxvars.checkpoint._matching import (
    Matching,
    factors_in,
    match,
    misfit,
    model_entries,
    starts_new,
)
from jaxvars.checkpoint._migrations import IMPLIED, warn_of_dropped
from jaxvars.checkpoint._opening import open_source
from jaxvars.checkpoint._processes import Team
from jaxvars.checkpoint._reading.source import Source
from jaxvars.checkpoint._reading.stacks import restacked
from jaxvars.checkpoint._renaming import Rename, by_new_name, new_names, renamer
from jaxvars.checkpoint._safetensors import SUFFIX, SafetensorsSource, find_file
from jaxvars.checkpoint._save import is_unchanging
from jaxvars.checkpoint._tensorflow.locating import find_prefix
