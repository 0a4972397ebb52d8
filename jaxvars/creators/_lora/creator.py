"""`LoRA`, as users see it."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import jax

from jaxvars import checkpoint
from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.store import Store
from jaxvars._core.state.state import State, layout_of
from jaxvars._storage.files import PathLike
from jaxvars._support.matching import Match
from jaxvars.checkpoint._inner import Rename
from jaxvars.creators._lora import files, merging, peft
from jaxvars.creators._lora.contents import Contents, adapters_among, belonging_to, no_factors
from jaxvars.creators._lora.declaring import Adapter
from jaxvars.creators._lora.loaded import LoadedPlan
from jaxvars.creators._lora.plan import NewPlan


class LoRA:
    """A creator that freezes each matching weight `w`, and trains `w + alpha / rank * a @ b`.

    It adapts trainables with two or more axes. The factors are `<weight>/<name>_a` and `_b`, and
    `b` starts at zero. States and files keep their scale and their axes. What it freezes stays
    frozen, even where the step uses the model without it.

    Args:
        rank: The factors' inner dimension.
        alpha: The scale of the update, by default `rank`.
        match: Which weights to adapt.
        freeze_rest: Whether to freeze the other trainables, such as biases, and batch statistics.
        axes: A letter for each axis of a weight: "i" for an input, "o" for an output, and "s" for
            one along which separate matrices are stacked, as in "sio". Or a dict from matches to
            such strings. By default, the last axis is the output and all others are inputs. A
            weight with no input or no output is not adapted.
        dtype: That of the factors. By default, the weight's, but at least float32.
        name: Adapters with different names can adapt one weight.
        train: Which variables to train whole and save with the factors, such as a new head.

    >>> lora = jv.creators.LoRA(rank=1)
    >>> model = jv.with_creator(lambda: jv.get_variable("w", (4, 4)).sum(), lora)
    >>> state = jv.transform(model).init(jax.random.key(0))
    >>> sorted(state.trainable()), sorted(lora.merge(state))
    (['w/lora_a', 'w/lora_b'], ['w'])
    """

    #: For an adapter whose file also has values of the base: what puts those in place.
    _base: Adapter | None = None

    def __init__(
        self,
        rank: int,
        alpha: float | None = None,
        match: Match = None,
        freeze_rest: bool = True,
        *,
        axes: str | Mapping[str, str] | None = None,
        dtype: Any = None,
        name: str = "lora",
        train: Match = None,
    ) -> None:
        plan = NewPlan(_checked(name), rank, alpha, match, train, axes, dtype)
        self._adapter = Adapter(name, plan, freeze_rest)

    @classmethod
    def load(
        cls, path: PathLike, *, name: str = "lora", trainable: bool = True, rename: Rename = None
    ) -> Self:
        """The adapter in a file or a folder. Its variables start at the saved values.

        It adapts the weights that it was trained on, and refuses a model that lacks one.

        Args:
            path: What `save` wrote, PEFT's folder, or a checkpoint of the adapter's training.
            name: The name that it is to have. Of several in a checkpoint, this one is read.
            trainable: Whether it trains on, or is frozen with its base.
            rename: From a weight's saved name to the model's: a function, or a dict of names and
                scopes, in which "" is the top. Without it, "/" matches ".", a stack its layers,
                and PEFT's names those that lack `model.` or `transformer.`, have Flax's endings,
                or are under a bridge's scope.
        """
        path, lora = Path(path).absolute(), cls.__new__(cls)
        if not path.exists():
            raise FileNotFoundError(
                f"There is no adapter at {path}. Pass a local file or folder. For one on the Hub, "
                "pass what `huggingface_hub.snapshot_download` returns."
            )
        plan: LoadedPlan
        if folder := peft.folder_of(path):
            plan = peft.PeftPlan(_checked(name), folder, trainable, rename)
        else:
            plan = LoadedPlan(_checked(name), path, files.read(path, name), trainable, rename)
        lora._adapter = Adapter(name, plan, freeze_rest=True)
        lora._base = Adapter(name, plan.base, freeze_rest=False) if plan.base else None
        return lora

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        """As a creator, adapt a matching weight."""
        if self._base:
            next_creator = functools.partial(self._base, next_creator)
        return self._adapter(next_creator, **kwargs)

    def merge(self, state: Mapping[str, Any], dtype: Any = None) -> dict[str, jax.Array]:
        """The variables with each update added in, for `init_from` of the model without LoRA.

        Of a `State`, optimizer slots are left out with the factors, and so is all else that is
        neither a weight nor a statistic of the model: metrics, counters and the random stream.
        The factors of adapters with other names stay.

        Args:
            state: A state or a dict. For an adapter from `load`, it may be the base alone.
            dtype: That of the adapted weights. By default it is at least float32, because half
                precision rounds a small update away.
        """
        return merging.merge(self._adapter.name, self._adapter.plan, state, dtype)

    def save(
        self,
        path: PathLike,
        state: State | Store,
        format: Literal["peft"] | None = None,
        *,
        rename: Rename = None,
    ) -> None:
        """Save all in which `state` may differ from the base, with its meaning, for `load`.

        The factors of other adapters are left out, so any that it lies on count as its base.

        Args:
            path: A `.safetensors` file, or else a folder for a checkpoint or for PEFT.
            state: A state or a store that has this adapter's factors.
            format: "peft" for the folder that Hugging Face's PEFT reads. Other files in it stay.
            rename: For PEFT, from a name such as "h.0.attn.c_attn.weight" to the Hub's: a function,
                or a dict of names and scopes. A new name of None leaves a variable out. Without
                it, `layers` goes under `model`, and `h` under `transformer`.
        """
        if format not in (None, "peft"):
            raise ValueError(f"format must be None or 'peft', not {format!r}.")
        if format is None and rename is not None:
            raise ValueError("`rename` is for format='peft'. Otherwise pass it to `LoRA.load`.")
        state = state.state if isinstance(state, Store) else state
        if not isinstance(state, State):
            raise TypeError(f"An adapter is saved from a State or a Store, not {type(state)}.")
        adapter, specs = self._adapter, layout_of(state).specs
        if adapter.name not in (adapters := adapters_among(specs)):
            raise no_factors(adapter.name, adapters)
        own = state.select(belonging_to(adapter.name, specs).__contains__)
        if format is None:
            checkpoint.save(path, own)
        else:
            contents = Contents.of(adapter.name, specs, own.to_dict())
            origin = adapter.plan if isinstance(adapter.plan, peft.PeftPlan) else None
            peft.write(Path(path), contents, state, adapter.uses, rename, origin)


def _checked(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name, re.ASCII)):
        raise ValueError(f"An adapter's name is letters, digits, '_', '.' and '-', not {name!r}.")
    return name
