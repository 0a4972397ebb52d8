"""`LanguageModel`, as users see it."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars import checkpoint
from jaxvars.recipes._base import check_counts
from jaxvars.recipes._language import generating, hub, saving
from jaxvars.recipes._language.architecture import Architecture
from jaxvars.recipes._language.decoder import EMBEDDING, HEAD, Decoder
from jaxvars.recipes._language.tokenizer import Tokenizer
from jaxvars.recipes._language.tokens import packed


class LanguageModel:
    """A pretrained decoder of the Llama family: Llama 2 and 3, SmolLM, Mistral, Qwen 2 and Qwen 3.

    It holds no arrays. Its variables are declared in the current scope when it is called, have the
    Hub's names, and start from the saved weights. The layers are stacks, such as
    `model.layers/mlp.up_proj.weight` with the shape (layers, outputs, inputs).

    Args:
        name_or_folder: A model's name on the Hugging Face Hub, or the folder that it was saved to.
        dtype: That of the variables, float32 by default. It computes in the dtype in which it reads
            them, which `creators.cast` may change.
        revision: A branch, a tag or a commit on the Hub.
    """

    #: The match for the weights of all projections, as for `LoRA` and `quantize`.
    PROJECTIONS = "*_proj.weight"

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        *,
        revision: str | None = None,
    ) -> None:
        dtype = jnp.dtype(jnp.float32 if dtype is None else dtype)
        if dtype.name not in ("float32", "bfloat16", "float16"):
            raise ValueError(
                f"dtype is float32, bfloat16 or float16, not {dtype}. For fewer bits, use "
                "`jv.creators.quantize`."
            )
        self._repository = repository = hub.Repository.find(name_or_folder, revision)
        self._config = repository.config()
        try:
            shape = Architecture.of(self._config)
        except ValueError as error:
            raise ValueError(f"Cannot run {repository.name}: in its config, {error}.") from None
        repository.fetch()
        self._identity = repository.identity()
        self._generation = hub.settings_in(repository.folder / hub.GENERATION)
        start = checkpoint.InitialValues(repository.weights())
        self._saved, is_tied = start.saved, shape.is_tied
        # As Transformers does, keep a head that was trained apart although the config ties it.
        if is_tied and HEAD in self._saved and EMBEDDING in self._saved:
            is_tied = not self._has_two(shape, start)
        self._decoder = Decoder(dataclasses.replace(shape, is_tied=is_tied), dtype)
        #: For each saved tensor that is used, the name that it has here.
        self._names = {x: x for x in self._saved if not x.endswith("rotary_emb.inv_freq")}
        if is_tied and EMBEDDING in self._saved:
            self._names.pop(HEAD, None)
        elif is_tied and HEAD in self._saved:
            self._names[HEAD] = EMBEDDING
        #: For each prefix that it has been called under: who owns the variables, and their values.
        self._scopes: dict[str, tuple[jv.Owner, checkpoint.InitialValues]] = {}

    def __call__(self, tokens: Any) -> jax.Array:
        """The logits of the token after each, in float32, with the shape (batch, length, words).

        `tokens` is an array with the shape (batch, length), or lists of unequal length. Negative
        numbers are padding, wherever they are, and no token sees them.
        """
        tokens, _, places = packed(tokens, self.words)

        def logits() -> jax.Array:
            hidden = self._decoder(tokens, jnp.arange(tokens.shape[1])[None])
            return self._decoder.logits(jnp.take_along_axis(hidden, places[..., None], axis=1))

        return self._with_weights(logits, tokens.shape[1])

    def generate(
        self,
        tokens: Any,
        steps: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        key: jax.Array | None = None,
        stop: Sequence[int] | None = None,
    ) -> jax.Array:
        """The new tokens, with the shape (batch, steps). After its end token, a row has `pad_id`.

        A row whose logits are not numbers, as after an overflow, ends with -1.

        Args:
            tokens: The prompts, in any form that the model takes.
            steps: The most tokens to generate.
            temperature: With 0, it takes the likeliest token. Otherwise it draws one.
            top_k: Draw only among so many of the likeliest.
            top_p: Draw only among the fewest whose probabilities add up to this.
            key: The PRNG key for the draws, by default `jv.next_key()`, which differs by replica.
            stop: The tokens that end a row, by default `end_ids`.
        """
        check_counts(steps=steps)
        sampler = generating.Sampler(temperature, top_k, top_p)
        prompts, lengths, _ = packed(tokens, self.words)
        key = jv.next_key() if temperature and key is None else key
        ends = np.asarray(self.end_ids if stop is None else stop)
        if ends.ndim != 1 or (ends.size and ends.dtype.kind not in "iu"):
            raise ValueError(f"stop is a list of token ids, such as `model.end_ids`, not {stop!r}.")
        given = self._decoder, prompts, lengths, steps, sampler, key, ends, self.pad_id
        return self._with_weights(lambda: generating.generate(*given), prompts.shape[1] + steps - 1)

    def save(self, folder: str | os.PathLike[str], weights: Mapping[str, Any] | jv.Store) -> None:
        """Write a folder that Transformers and this class load, with the tokenizer.

        Args:
            folder: A new or an empty one.
            weights: A state, a store, or what `lora.merge` gives. Each weight keeps its dtype.
        """
        weights = weights.state if isinstance(weights, jv.Store) else weights
        shapes = {name: self._saved[saved].shape for saved, name in self._names.items()}
        tensors = saving.tensors_of(weights, saving.prefix_in(weights, self._scopes), shapes)
        config = self._config | {"tie_word_embeddings": self._decoder.shape.is_tied}
        saving.save(Path(folder), tensors, config, self._unchanged())

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._unchanged().folder)

    @property
    def tokenizer(self) -> Tokenizer:
        """What turns texts and chats into this model's tokens, and back."""
        return self._tokenizer

    @property
    def folder(self) -> Path:
        """Where its files are. For a model from the Hub, that is in the cache."""
        return self._repository.folder

    @property
    def revision(self) -> str | None:
        """The commit on the Hub, or None for a folder."""
        return self._repository.revision

    @property
    def files(self) -> list[Path]:
        """Its config, its weights and its tokenizer."""
        names = (hub.CONFIG, hub.GENERATION, *hub.WEIGHT_FILES, *hub.TOKENIZER_FILES)
        return self._repository.files(*names)

    @property
    def words(self) -> int:
        """The number of tokens that it has."""
        return self._decoder.shape.words

    @property
    def max_length(self) -> int:
        """The most tokens in a row that it was made for."""
        return self._decoder.shape.max_length

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens with which it ends a text or an answer."""
        return self._ids("eos_token_id")

    @property
    def pad_id(self) -> int:
        """The token with which `generate` fills a row after its end."""
        return (*self._ids("pad_token_id"), *self.end_ids, 0)[0]

    @property
    def saved_dtype(self) -> Any:
        """The narrowest dtype that holds the saved weights exactly. It suits a frozen model."""
        dtype = jnp.result_type(*{self._saved[name].dtype for name in self._names})
        return dtype if dtype.itemsize == 2 else jnp.dtype(jnp.float32)

    @property
    def is_quantized(self) -> bool:
        """Whether bitsandbytes has quantised its projections. They then stay so, and are frozen."""
        return bool(self._config.get("quantization_config"))

    @property
    def partition(self) -> dict[str, tuple[str | None, ...]]:
        """The rules for `creators.partition`, which split each layer by heads and by features."""
        by_outputs = {f"*.{name}_proj.weight": ("model", None) for name in "q k v gate up".split()}
        return by_outputs | {f"*.{name}_proj.weight": (None, "model") for name in ("o", "down")}

    def _with_weights(self, compute: Callable[[], jax.Array], length: Any) -> jax.Array:
        """Call `compute`, in which the decoder finds or creates this model's variables."""
        is_short = isinstance(length, int) and length <= self.max_length
        if self._decoder.shape.is_bounded and not is_short:
            raise ValueError(
                f"rope_type='dynamic' is implemented up to {self.max_length} tokens, not {length}."
            )
        prefix = f"{scope}/" if (scope := jv.get_variable_scope()) else ""
        if prefix not in self._scopes:
            names = {saved: prefix + name for saved, name in self._names.items()}
            start = checkpoint.InitialValues(self._unchanged().weights(), rename=names.get)
            self._scopes[prefix] = jv.Owner(None, f"{prefix}model", source=self._identity), start
        owner, start = self._scopes[prefix]

        def run() -> jax.Array:
            owner.claim()
            with jv.variable_scope("", reuse="auto"), jv.variable_creator_scope(start):
                result = compute()
            if start.unused:
                raise ValueError(
                    f"Cannot run {self._repository.name}: it has the weight {start.unused[0]!r}, "
                    "which its config does not describe. Use the config that was saved with it."
                )
            return result

        return jv.run_scoped(run)  # As one transformation, so a failure leaves a store as it was.

    def _unchanged(self) -> hub.Repository:
        if self._repository.identity() != self._identity:
            raise OSError(
                f"{self.folder} has been changed or removed since this model was made from it. "
                "Make a new `LanguageModel`."
            )
        return self._repository

    @staticmethod
    def _has_two(shape: Architecture, start: checkpoint.InitialValues) -> bool:
        """Whether the saved head differs from the saved embedding."""
        decoder = Decoder(shape, jnp.float32)
        tables = jv.with_creator(lambda: [decoder.table(x) for x in (EMBEDDING, HEAD)], start)
        saved = jv.transform(tables).init(jax.random.key(0))
        return not np.array_equal(saved[EMBEDDING], saved[HEAD])

    def _ids(self, key: str) -> tuple[int, ...]:
        found = self._generation.get(key, self._config.get(key))
        ids = found if isinstance(found, list) else [found]
        return tuple(x for x in ids if isinstance(x, int) and 0 <= x < self.words)
