"""An adapter's own file: a safetensors file whose metadata has each variable's role."""

from pathlib import Path

from jaxvars._storage.rereading import retrying
from jaxvars.checkpoint._inner import open_source
from jaxvars.creators._lora.contents import Contents, adapters_among, belonging_to


def read(path: Path, name: str) -> Contents:
    """The adapter in what `lora.save` wrote, or in any checkpoint of its training."""

    def attempt() -> Contents:
        source = open_source(path)
        specs = {name: entry.spec for name, entry in source.entries.items()}
        adapter = _chosen(path, adapters_among(specs), name)
        stacks = (name for name, entry in source.entries.items() if entry.is_stack)
        return Contents.of(adapter, specs, source.load(belonging_to(adapter, specs)), stacks)

    return retrying(attempt)


def _chosen(path: Path, saved: list[str], name: str) -> str:
    if not saved:
        raise ValueError(
            f"{path} has no LoRA factors that say their scale and their axes. Pass the adapter, "
            "not its base. If its factors lack those, `restore` it into a model inside the LoRA of "
            "the training, and write it again with `lora.save`."
        )
    if len(saved) > 1 and name not in saved:
        raise ValueError(f"{path} has the adapters {saved}. Pass the `name` of the one to load.")
    return name if name in saved else saved[0]
