"""The keys of a training config, with their types and defaults."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PositiveInt

from jaxvars._support.reported import ConfigError
from jaxvars._support.sizes import budget_in_bytes
from jaxvars._support.spelling import did_you_mean
from jaxvars._tables.keys import FOR_TABLES, DataConfig
from jaxvars._tables.section import (
    Fraction,
    Positive,
    Reference,
    Section,
    Size,
    Text,
    Texts,
    Weight,
    is_reference,
    one_of,
)

#: The keys of `model` that each recipe takes.
RECIPES = {
    "kmeans": "k starts init distance tolerance",
    "gmm": "k covariance regularization tolerance",
    "wals": "rank regularization unobserved_weight row_weights column_weights tolerance",
}
#: What the run of a language model can be exported as.
FORMATS = ("transformers", "peft")
_FOR_GRADIENTS = (
    "optimizer precision memory average shard tensor_parallel partition ps lora quantize".split()
)
#: The keys and sections that only a language model takes.
_ONLY_LANGUAGE = "model.pretrained model.revision data.max_length data.too_long generate".split()
#: Of the sections that a language model takes only in part: the other keys that it takes.
_ALSO_LANGUAGE = {
    "model": "name",
    "data": "path test_path holdout",
    "init": "freeze",
    "lora": "rank alpha match train",
    "ps": "",
    "average": "",
}
#: What to do in place of setting a key that does nothing.
_INSTEAD = {
    "model.pretrained": "To fine-tune a language model, use the preset `chat`.",
    "init.checkpoint": "To start from a run, export it, and set model.pretrained to that folder.",
}
#: A language model's default learning rates. The one that suits LoRA would ruin the whole model.
_LORA_RATE, _FULL_RATE = 1e-3, 3e-5
_FOR_REPLICAS = "replicas processes cluster shard shard_slots tensor_parallel partition".split()


class ModelConfig(Section):
    name: Annotated[str, one_of("mlp", "cnn", "language", *RECIPES)] = "mlp"
    pretrained: Text | None = None
    revision: Text | None = None
    hidden: list[Size] = [128, 128]
    channels: list[Size] = [32, 64]
    # GELU is the default, as ReLU's kink magnifies rounding differences between replica counts.
    activation: Literal["gelu", "relu", "tanh"] = "gelu"
    dropout: Fraction = 0.0
    step: Reference | None = None
    options: dict[str, Any] = {}
    k: Size = 8
    starts: Size = 1
    init: Literal["k-means++", "random"] = "k-means++"
    distance: Literal["euclidean", "cosine"] = "euclidean"
    covariance: Literal["full", "diagonal"] = "full"
    rank: Size = 8
    regularization: Weight | None = None
    unobserved_weight: Weight = 0.0
    row_weights: Weight | list[Weight] | None = None
    column_weights: Weight | list[Weight] | None = None
    tolerance: Weight = 1e-4

    @property
    def is_language(self) -> bool:
        return self.name == "language"

    @property
    def uses_activation(self) -> bool:
        is_cnn = self.name == "cnn"
        return bool((is_cnn or self.name == "mlp") and (self.hidden or (is_cnn and self.channels)))


class OptimizerConfig(Section):
    name: Annotated[str, one_of("adam", "sgd")] = "adam"
    learning_rate: Positive = 1e-3
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    warmup: Annotated[int, Field(ge=0, lt=2**31)] = 0
    momentum: Fraction = 0.9
    weight_decay: Weight = 0.0
    decay_match: Texts | None = None
    clip_norm: Positive | None = None
    accumulate: Size = 1
    shard_slots: bool = False
    slot_bits: Literal[8] | None = None
    loss_scale: Literal["dynamic"] | Positive | None = None
    options: dict[str, Any] = {}


class InitConfig(Section):
    checkpoint: Text | None = None
    partial: bool = False
    rename: dict[str, str | None] | Reference = {}
    freeze: Texts = []
    freeze_statistics: bool = False
    options: dict[str, Any] = {}


class LoRAConfig(Section):
    rank: Annotated[int, Field(ge=0, le=2**16)] = 0
    alpha: Positive | None = None
    match: Texts | None = None
    train: Texts = []
    freeze_rest: bool = True
    axes: str | dict[str, str] | None = None


class EvalConfig(Section):
    every: PositiveInt | None = None
    metric: str = "loss"
    patience: PositiveInt | None = None
    keep_best: bool = True
    at_start: bool = False
    batch_size: Size = 512


class GenerateConfig(Section):
    max_tokens: Size = 256
    temperature: Weight = 0.0
    top_k: Size | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None


class CheckpointConfig(Section):
    every: PositiveInt | None = None
    keep: PositiveInt | None = 3


class ClusterConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    process_id: Annotated[int, Field(ge=0)] | None = None
    detect: bool = False


class ServersConfig(Section):
    workers: Annotated[int, Field(ge=0, le=1024)] = 0
    servers: Annotated[int, Field(ge=1, le=1024)] = 1
    max_staleness: Annotated[int, Field(ge=0)] = 32
    processes: bool = False
    scheduler: Annotated[str, Field(pattern=r"^tls://\S+:\d+$")] | None = None
    tls_ca: Text | None = None
    tls_cert: Text | None = None
    tls_key: Text | None = None


def _budget(value: Any) -> Any:
    value = int(value) if isinstance(value, str) and value.isdecimal() else value
    count = budget_in_bytes(value)
    return value if isinstance(value, str) else count


def _kinds(value: Any) -> Any:
    kinds = value.values() if isinstance(value, dict) else [value]
    if any(kind not in ("nf4", "int8", None) for kind in kinds):
        raise ValueError("Use nf4, int8 or null, alone or for each scope, as in {encoder: nf4}")
    return value


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    steps: Annotated[int, Field(ge=0, lt=2**31)] = 1000
    replicas: Annotated[int, Field(ge=1, le=1024)] = 1
    processes: Annotated[int, Field(ge=1, le=1024)] = 1
    batch_size: Size | Literal["all"] = 64
    log_every: PositiveInt = 100
    precision: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    memory: Annotated[int | str, pydantic.BeforeValidator(_budget)] = "auto"
    average: Fraction | None = None
    shard: bool | Texts = False
    tensor_parallel: Annotated[int, Field(ge=1, le=1024)] = 1
    partition: dict[str, list[Literal["model"] | None]] = {}
    quantize: Annotated[str | dict[str, str | None] | None, pydantic.BeforeValidator(_kinds)] = None
    hooks: list[Reference] = []
    python_path: Texts = []
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    init: InitConfig = InitConfig()
    lora: LoRAConfig = LoRAConfig()
    eval: EvalConfig = EvalConfig()
    generate: GenerateConfig = GenerateConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    ps: ServersConfig = ServersConfig()


def parse_keys(values: dict[Any, Any]) -> Config:
    """`values` as a config, or an error with a line for each key that is wrong by itself."""
    try:
        return Config.model_validate(values)
    except pydantic.ValidationError as error:
        raise ConfigError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None


def validate(values: dict[Any, Any]) -> Config:
    """Like `parse_keys`, but the keys must also fit together."""
    config = parse_keys(values)
    if conflicts := list(_conflicts(config)):
        raise ConfigError("\n".join(conflicts))
    if config.data.path and config.data.name == "digits":  # A file replaces the default data set.
        config = changed(config, "data", name="file")
    if config.model.is_language and "learning_rate" not in config.optimizer.model_fields_set:
        rate = _LORA_RATE if config.lora.rank else _FULL_RATE
        config = changed(config, "optimizer", learning_rate=rate)
    return config


def changed(config: Config, section: str, **keys: Any) -> Config:
    """`config`, with other values for some keys of a section."""
    return config.model_copy(update={section: getattr(config, section).model_copy(update=keys)})


def _conflicts(config: Config) -> Iterator[str]:
    """A message for each combination of keys that is wrong, though each is valid alone."""
    if config.replicas % config.processes:
        yield (
            f"replicas={config.replicas} is the total over processes={config.processes}, so it "
            "must be a multiple of it."
        )
    has_own_rules = ":" in config.model.name or config.model.is_language
    if config.tensor_parallel > 1 and not (config.partition or has_own_rules):
        yield "tensor_parallel needs `partition`, which says which variables to split."
    if config.eval.patience and not config.eval.every:
        yield "eval.patience counts periodic evaluations, so it needs eval.every."
    if config.model.name in ("gmm", "wals") and config.batch_size != "all":
        yield f"model.name={config.model.name} needs every row in each step. Set batch_size=all."
    own = RECIPES.get(config.model.name)
    unused = [key for key in differences(Config(), config) if _is_unused(key, config)]
    for key in unused:
        fix = _INSTEAD.get(key, "Remove it.")
        yield f"{key} does nothing for model.name={config.model.name}. {fix}"
    if config.model.is_language:
        yield from _language_conflicts(config)
        if unused:  # What follows would give advice on keys that must go.
            return
    for name in ("data", "model", "optimizer"):
        section = getattr(config, name)
        if section.options and ":" not in section.name:
            yield f"{name}.options are keywords for a module:function, not for {section.name}."
    if config.optimizer.slot_bits and config.optimizer.name != "adam":
        yield "optimizer.slot_bits needs optimizer.name=adam. Change the name, or remove the key."
    cluster = config.cluster
    if not cluster.detect and (cluster.coordinator is None) != (cluster.process_id is None):
        yield "Set cluster.coordinator and cluster.process_id together, or set cluster.detect=true."
    if (cluster.process_id or 0) >= config.processes:
        yield f"cluster.process_id counts from 0, so it must be below processes={config.processes}."
    if config.data.features == "rich" and (own or config.model.name == "cnn"):
        yield f"model.name={config.model.name} takes only data.features=plain."
    if config.data.features == "rich" and config.data.is_raw:
        yield "Streams and sequences reach the model as they are. Remove data.features."
    if config.data.features == "rich" and not config.data.scale:
        yield "data.scale=false leaves features as they are, so it needs data.features=plain."
    if both := set(config.data.numeric) & set(config.data.categorical):
        yield f"{min(both)!r} is in both data.numeric and data.categorical. Remove one."
    yield from _server_conflicts(config)
    yield from _fine_tuning_conflicts(config)


def _is_unused(key: str, config: Config) -> bool:
    """Whether the config's kind of model takes no notice of a key."""
    section, _, field = key.partition(".")
    if key in _ONLY_LANGUAGE or section in _ONLY_LANGUAGE:
        return not config.model.is_language
    if config.model.is_language:
        is_file = key == "data.name" and config.data.name == "file"
        taken = _ALSO_LANGUAGE.get(section)
        return not (taken is None or field in taken.split() or is_file)
    if (own := RECIPES.get(config.model.name)) is None:
        return section == "model" and any(field in keys.split() for keys in RECIPES.values())
    if section == "model":
        return field not in ("name", *own.split())
    return section in _FOR_GRADIENTS or field in ("freeze", "at_start")


def _language_conflicts(config: Config) -> Iterator[str]:
    if config.batch_size == "all":
        yield "A language model needs a number for batch_size. See also optimizer.accumulate."
    if config.quantize and not config.lora.rank:
        yield "quantize freezes the projections, so it needs lora.rank. Set that, or remove it."
    if config.partition and config.tensor_parallel == 1:
        yield "partition does nothing without tensor_parallel. Set that too."
    sampling = config.generate
    if (sampling.top_k or sampling.top_p) and not sampling.temperature:
        yield "generate.top_k and top_p do nothing without generate.temperature. Set that too."


def _fine_tuning_conflicts(config: Config) -> Iterator[str]:
    data = config.data
    if config.lora != LoRAConfig() and not config.lora.rank:
        yield "The lora keys do nothing without a rank. Set lora.rank too."
    has_start = config.init.checkpoint or config.model.is_language
    if config.quantize and not (has_start or config.model.name in RECIPES):
        yield "quantize would freeze random weights. Set init.checkpoint to trained ones."
    if config.init.freeze_statistics and not config.init.freeze:
        yield "init.freeze_statistics holds the statistics under init.freeze. Set that too."
    for key in differences(DataConfig(), data) if data.is_raw else ():
        if key in FOR_TABLES or (data.stream and key in ("test_path", "holdout")):
            yield f"data.{key} does nothing for {'a stream' if data.stream else 'sequences'}."
    if config.init.options and not is_reference(config.init.checkpoint):
        yield "init.options are keywords for an init.checkpoint that is a module:function."
    if config.optimizer.decay_match and (
        ":" in config.optimizer.name or not config.optimizer.weight_decay
    ):
        yield "optimizer.decay_match needs optimizer.weight_decay, and optimizer.name adam or sgd."
    if data.is_raw and config.model.name in RECIPES:
        yield f"model.name={config.model.name} takes neither a stream nor sequence labels."
    if data.task == "sequence" and ":" not in config.model.name and not config.model.step:
        yield "data.task=sequence needs a model of your own. Set model.name to a module:function."
    if data.stream and (":" not in data.name or config.ps.workers or config.batch_size == "all"):
        yield "data.stream needs data.name=module:function, a numeric batch_size and no ps.workers."
    if data.stream and data.task != "regression" and not data.classes:
        yield "A stream's labels cannot be counted. Set data.classes, or data.task=regression."
    if data.classes and not data.is_raw:
        yield "data.classes is for data.stream and data.task=sequence. Remove it."


def _server_conflicts(config: Config) -> Iterator[str]:
    ps = config.ps
    for key in differences(Config(), config):
        if key.startswith("ps.") and not ps.workers:
            yield f"{key} does nothing without parameter servers. Set ps.workers too."
        elif ps.workers and key.removeprefix("optimizer.").split(".")[0] in _FOR_REPLICAS:
            yield f"{key} is for mirrored training, and cannot be used with ps.workers. Remove one."
        elif key.startswith("ps.tls") and not ps.scheduler:
            yield f"{key} is for joining ps.scheduler. Local processes make their own credentials."
    if ps.scheduler and ps.processes:
        yield "ps.processes starts a cluster, and ps.scheduler joins one. Remove one."
    if ps.scheduler and not (ps.tls_ca and ps.tls_cert):
        yield "ps.scheduler needs ps.tls_ca and ps.tls_cert, and ps.tls_key if the key is apart."


def differences(old: Section, new: Section, prefix: str = "") -> dict[str, str]:
    """For each key that differs, a phrase that says how."""
    found = {}
    for (name, was), (_, now) in zip(old, new, strict=True):
        if isinstance(was, Section):
            found.update(differences(was, now, f"{prefix}{name}."))
        elif was != now:
            found[prefix + name] = f"{prefix}{name} was {was} and is now {now}"
    return found


def keys_of(section: type[Section] = Config, prefix: str = "") -> list[str]:
    """Every valid key, dotted."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.default, Section):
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
    while "." in key and key not in keys_of():  # Pydantic appends the type that it tried.
        key = key.rpartition(".")[0]
    reason = str(problem["ctx"]["error"]) if problem["type"] == "value_error" else problem["msg"]
    return f"Bad value {value!r:.60} for {key!r}. {reason}{'.' * (reason[-1] not in '.?')}"


def _suggestion(key: str) -> str:
    keys = keys_of()
    last = key.rpartition(".")[2]
    misplaced = [k for k in keys if k.rpartition(".")[2] == {"lr": "learning_rate"}.get(last, last)]
    if len(misplaced) == 1:
        return f" Did you mean {misplaced[0]!r}?"
    return did_you_mean(key.lower(), keys) or f" The keys are {', '.join(keys)}."
