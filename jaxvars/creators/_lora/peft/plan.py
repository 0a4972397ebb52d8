"""Fitting an adapter for the Hub's model to one that names or stores its weights otherwise."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._rewrites.low_rank import Use
from jaxvars.checkpoint._inner import Rename
from jaxvars.creators._lora.contents import Update
from jaxvars.creators._lora.loaded import LoadedPlan
from jaxvars.creators._lora.peft import folder, hub, reading
from jaxvars.creators._lora.peft.config import Config

_UNTIE = "If the model ties the two, give the head a variable of its own, `lm_head.weight`."


class PeftPlan(LoadedPlan):
    """Without `rename`, a variable may lack the Hub's root, and may be under a bridge's scope."""

    def __init__(self, name: str, path: Path, trainable: bool, rename: Rename) -> None:
        fields, tensors = folder.load(path)
        self.config = Config(path / folder.CONFIG, fields)
        contents = reading.contents_of(path, self.config, tensors)
        #: Those of the weights in the Hub's model.
        self.names = {*contents.updates, *contents.whole}
        are_distinct = len(set(map(hub.without_root, self.names))) == len(self.names)
        self._is_loose = rename is None and are_distinct
        super().__init__(name, path, contents, trainable, rename)

    def uses(self, weight: str) -> set[Use]:
        """What PEFT does with a matrix that this has adapted, whether or not it was traced."""
        saved = self._saved_names(self._alias(weight)) if weight in self._seen else []
        updates = (self._contents.updates[x] for x in saved if x in self._contents.updates)
        return {update.use or Use.LOOKUP for update in updates if len(update.factor.axes) == 2}

    def _spelled(self, name: str) -> str:
        name = hub.spelled(name)
        return hub.without_root(name) if self._is_loose else name

    def _alias(self, name: str) -> str:
        inner = name.partition("/")[2]
        is_scoped = self._is_loose and not self._saved_names(name) and self._saved_names(inner)
        return inner if is_scoped else name

    def _fitted_update(self, saved: str, weight: Spec, shape: tuple[int, ...]) -> Update:
        update = self._contents.updates[saved]
        inputs, outputs = len(update.a), update.b.shape[1]
        if len(update.factor.axes) > 2:
            if not hub.is_kernel(weight.name) or math.prod(shape[:-1]) != inputs:
                return update
            # PyTorch has the channels before the window, and Flax has them after it.
            a = update.a.reshape(shape[-2], -1, update.a.shape[-1]).swapaxes(0, 1)
            axes = "o".rjust(len(shape), "i")
            return reading.with_axes(update._replace(a=a.reshape(update.a.shape)), axes)
        if len(shape) > 2:  # Flax's attention keeps its heads on an axis of their own.
            count = next((i for i in range(len(shape)) if math.prod(shape[:i]) == inputs), 0)
            axes = ("i" * count).ljust(len(shape), "o")
            return reading.with_axes(update, axes) if hub.is_kernel(weight.name) else update
        if inputs != outputs:
            return reading.with_axes(update, "io" if shape == (inputs, outputs) else "oi")
        if update.use is Use.PRODUCT and (hub.is_kernel(weight.name) or hub.may_be_conv1d(saved)):
            first = hub.inputs_come_first(weight.name, self._seen)
            return update if first is None else reading.with_axes(update, "io" if first else "oi")
        return update

    def _fitted_value(self, saved: str, spec: Spec, shape: tuple[int, ...]) -> np.ndarray:
        value = self._contents.whole[saved]
        if not hub.is_kernel(spec.name) or value.ndim < 2:
            return value
        if hub.may_be_conv1d(saved) and value.shape == shape:
            if value.shape == value.T.shape and not self.config.fan_in_fan_out:
                raise ValueError(
                    f"{self._path} does not say whether the square weight {saved!r} is "
                    f"`(in, out)`. Name {spec.name!r} `weight`, and store it as the Hub does."
                )
            return value
        return np.moveaxis(value, (0, 1), (-1, -2))

    def _check_model(self, model: Mapping[str, Spec]) -> None:
        takers: dict[str, Spec] = {}
        for name in filter(model.__contains__, self._seen):
            is_scanned = any(self._seen[name].placement.stacks)
            for saved in self._saved_names(self._alias(name), is_scanned=is_scanned):
                if (other := takers.setdefault(saved, model[name])).name != name:
                    raise ValueError(
                        f"{saved!r} in {self._path} could be {other.name!r} or {name!r}. Say "
                        "which with `rename`."
                    )
        self._check_layouts(takers, model)
        for saved in filter(hub.is_token_table, takers):
            if self._is_untied(saved) and not hub.has_own_head(takers[saved], model):
                raise ValueError(
                    f"{self._path} changes {saved!r} for the lookup alone, and PEFT's output layer "
                    f"does not see that. But the model has no other weight for it. {_UNTIE} If it "
                    f"has no head, set 'task_type' to 'FEATURE_EXTRACTION' in {folder.CONFIG}."
                )

    def _is_untied(self, table: str) -> bool:
        contents, config = self._contents, self.config
        is_trained = table in contents.updates or table not in contents.fixed
        return is_trained and config.may_have_head and hub.TIED_HEAD not in contents.optional

    def _check_layouts(self, takers: Mapping[str, Spec], model: Mapping[str, Spec]) -> None:
        """A square weight is taken to be stored as on the Hub. The others show if that is right."""
        square, is_transposed = None, False
        for saved, spec in takers.items():
            if hub.is_kernel(spec.name) or hub.may_be_conv1d(saved) or not hub.is_in_a_layer(saved):
                continue
            if update := self._contents.updates.get(saved):
                shape = (update.b.shape[1], len(update.a)) if update.factor.axes == "oi" else ()
            else:
                shape = self._contents.whole[saved].shape
            if len(shape) == 2 and shape[0] == shape[1]:
                square = spec.name
            elif len(shape) == 2 and spec.shape[-2:] != shape:
                is_transposed = True
        if square and (is_transposed or hub.inputs_come_first(square, model)):
            raise ValueError(
                f"The model stores linear weights as `(in, out)`, unlike the Hub's, so the square "
                f"{square!r} may be transposed too. If all are, name them `kernel`. For factors it "
                f"is enough to set 'fan_in_fan_out' to true in {self._path / folder.CONFIG}."
            )

    def _new_name(self, saved: str, base: Mapping[str, Spec]) -> str:
        is_spelled_alike = all(self._names[name] in base for name in self._contents.updates)
        if saved == hub.TIED_HEAD or not (is_spelled_alike or self._is_renamed):
            raise self._not_taken(saved, base)
        return super()._new_name(saved, base)

    def _advice(self, saved: str) -> str:
        if saved == hub.TIED_HEAD:
            return f"It changes the output layer otherwise than the embedding. {_UNTIE}"
        return super()._advice(saved)
