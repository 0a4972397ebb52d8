"""The keys of a training config, with their types and defaults."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PositiveInt

from jaxvars._core.errors import did_you_mean


class ConfigError(ValueError):
    """A mistake in what the user asked for. The command prints it and exits with status 2."""


_Size = Annotated[int, Field(ge=1, le=2**20)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )


class DataConfig(_Section):
    name: Literal["digits"] = "digits"
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2


class ModelConfig(_Section):
    name: Literal["mlp"] = "mlp"
    hidden: list[_Size] = [128, 128]


class OptimizerConfig(_Section):
    name: Literal["adam", "sgd"] = "adam"
    learning_rate: Annotated[float, Field(gt=0)] = 1e-3
    schedule: Literal["constant", "cosine"] = "constant"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0.0


class CheckpointConfig(_Section):
    every: PositiveInt | None = None
    keep: PositiveInt | None = 3


class ClusterConfig(_Section):
    coordinator: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    process_id: Annotated[int, Field(ge=0)] | None = None
    detect: bool = False


class Config(_Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    steps: Annotated[int, Field(ge=0, lt=2**31)] = 1000
    replicas: Annotated[int, Field(ge=1, le=1024)] = 1
    processes: Annotated[int, Field(ge=1, le=1024)] = 1
    batch_size: _Size = 64
    log_every: PositiveInt = 100
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()


def validate(values: dict[Any, Any]) -> Config:
    """`values` as a config, or an error with a line for each mistake."""
    try:
        config = Config.model_validate(values)
    except pydantic.ValidationError as error:
        raise ConfigError("\n".join(map(_explain, error.errors()))) from None
    if conflicts := list(_conflicts(config)):
        raise ConfigError("\n".join(conflicts))
    return config


def _conflicts(config: Config) -> Iterator[str]:
    """The mistakes that lie between two keys."""
    if config.replicas % config.processes:
        yield (
            f"replicas={config.replicas} is the total over processes={config.processes}, so it "
            "must be a multiple of it."
        )
    cluster = config.cluster
    if not cluster.detect and (cluster.coordinator is None) != (cluster.process_id is None):
        yield "Set cluster.coordinator and cluster.process_id together, or set cluster.detect=true."
    if (cluster.process_id or 0) >= config.processes:
        yield f"cluster.process_id counts from 0, so it must be below processes={config.processes}."


def differences(old: _Section, new: _Section, prefix: str = "") -> dict[str, str]:
    """For each key that differs, a phrase that says how."""
    found = {}
    for (name, was), (_, now) in zip(old, new, strict=True):
        if isinstance(was, _Section):
            found.update(differences(was, now, f"{prefix}{name}."))
        elif was != now:
            found[prefix + name] = f"{prefix}{name} was {was} and is now {now}"
    return found


def keys_of(section: type[_Section] = Config, prefix: str = "") -> list[str]:
    """Every valid key, dotted."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.default, _Section):
            keys += keys_of(type(field.default), f"{prefix}{name}.")
    return keys


def _explain(problem: Any) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        while isinstance(value, dict) and len(value) == 1:  # A misspelt section, with its key.
            ((inner, value),) = value.items()
            key += f".{inner}"
        return f"Unknown key {key!r}.{_suggestion(key)}"
    if problem["type"] == "model_type":
        inside = [known for known in keys_of() if known.startswith(f"{key}.")]
        return f"{key!r} is a section, not a value. Its keys are {', '.join(inside)}."
    return f"Bad value {value!r:.60} for {key!r}. {problem['msg']}."


def _suggestion(key: str) -> str:
    keys = keys_of()
    last = key.rpartition(".")[2]
    misplaced = [k for k in keys if k.rpartition(".")[2] == {"lr": "learning_rate"}.get(last, last)]
    if len(misplaced) == 1:
        return f" Did you mean {misplaced[0]!r}?"
    return did_you_mean(key.lower(), keys) or f" The keys are {', '.join(keys)}."
