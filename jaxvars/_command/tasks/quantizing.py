"""The quantisation that a config asks for."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxvars._command.config.schema import Config
from jaxvars._core.frames.context import Creator
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._rewrites.codes.coding import Coding
from jaxvars._support.matching import matcher, selects
from jaxvars._support.reported import ConfigError
from jaxvars.creators._quantizing import is_base_matrix, with_coding
from jaxvars.creators._support import Axes


def kinds_by_scope(config: Config) -> dict[str, Any]:
    return {"*": config.quantize} if isinstance(config.quantize, str) else config.quantize or {}


def kind_for(config: Config, name: str) -> Any:
    """The kind of the first scope that selects a variable, or None."""
    return next((x for scope, x in kinds_by_scope(config).items() if selects(scope, name)), None)


class Quantizer:
    """A creator that quantises the weights which a run takes from its start, and no new ones.

    Until `begin` or `resume` has said which those are, it only notes what it is `offered`.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._trains_matrix = config, False
        self._codings: Mapping[str, Coding] | None = None
        #: How each weight that the config selects would be stored.
        self.offered: dict[str, Coding] = {}

    @property
    def frozen(self) -> list[str]:
        return sorted(self._codings or ())

    def begin(self, codings: Mapping[str, Coding]) -> None:
        """For a new run, which stores these variables in codes."""
        self._codings = codings

    def resume(self, saved: Iterable[Spec]) -> None:
        """For the run that has saved these variables."""
        self.begin({x.name: x.coding for x in saved if x.coding and not is_bookkeeping(x)})

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        if self._codings is None:
            self._note(kwargs)
            return next_creator(**kwargs)
        shape, own = tuple(kwargs["shape"] or ()), self._codings.get(kwargs["name"])
        # A weight whose shape has changed is left for the restore to report.
        if own and shape[-len(own.shape) :] == own.shape:
            coding = Coding.of(own.kind, shape, kwargs["dtype"], own.axes)
            kwargs = {"coding": coding, **kwargs}
        elif kwargs["trainable"] and len(shape) - len(kwargs.get("stacked_axes", ())) > 1:
            self._trains_matrix = True
        return next_creator(**kwargs)

    def check_trains(self) -> None:
        """After a step's trace, refuse to train only biases unless `init.freeze` says so too."""
        config = self._config
        is_meant = not config.steps or all(map(matcher(config.init.freeze), self.frozen))
        if not (self._trains_matrix or is_meant):
            raise self.nothing_to_train()

    def nothing_to_train(self) -> ConfigError:
        return ConfigError(
            "quantize freezes every weight with two or more axes here, which leaves at most biases "
            "and scales to train. Set lora.rank, or quantise only some scopes, as in "
            "quantize='{SCOPE: nf4}'. To train just what is left, name the others in init.freeze. "
            f"They are: {', '.join(self.frozen)}."
        )

    def _note(self, kwargs: dict[str, Any]) -> None:
        name, config = kwargs["name"], self._config
        if not (kind := kind_for(config, name)) or "coding" in kwargs or not is_base_matrix(kwargs):
            return
        if coding := with_coding(kwargs, kind, Axes(config.lora.axes, "LoRA")).get("coding"):
            self.offered[name] = coding
