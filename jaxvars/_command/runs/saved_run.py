"""Opening a run's folder, or an export's assets, to use the model."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars import checkpoint
from jaxvars._command.config import user_code
from jaxvars._command.config.loading import Overrides
from jaxvars._command.config.schema import Config, OptimizerConfig, differences
from jaxvars._command.data import raw, sources
from jaxvars._command.data.preparing import Batch, Prepared, Preprocessing, prepare_again
from jaxvars._command.runs import checks, run_files, trust
from jaxvars._command.runs.checkpoints import find_checkpoint
from jaxvars._command.runs.cluster import with_precision
from jaxvars._command.runs.jobs.rows import example_row, make_task, rows_to_evaluate
from jaxvars._command.runs.run_files import CONFIG, PREPROCESSING
from jaxvars._command.runs.run_folder import incompatible_changes
from jaxvars._command.tasks.task import OUTPUTS, Task
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.state.state import arrays_of, layout_of
from jaxvars._export import MANIFEST
from jaxvars._loop import room
from jaxvars._loop.fitting import BEST
from jaxvars._loop.probe import differ
from jaxvars._storage.rereading import Replaced, retrying
from jaxvars._support.reported import ConfigError
from jaxvars._tables.reading import files
from jaxvars.checkpoint._inner import Entry, match, open_source

T = TypeVar("T")


class SavedInputs:
    """How a model's rows are read and encoded. That is all that an export's assets say."""

    def __init__(self, config: Config, preprocessing: Preprocessing) -> None:
        self.config, self.preprocessing = config, preprocessing

    def read(self, data: Any) -> files.Rows:
        config, names, rules = self.config.data, self.preprocessing.names, self.preprocessing.rules
        if config.is_raw:
            return raw.features_in(data, config)
        if isinstance(data, str | os.PathLike):
            expected = [*names, *filter(None, [config.label])]
            parts = files.read(Path(data), config, expected, rules.guess_encoding)
        else:
            parts = sources.from_python("the data", data, config.label or next(iter(names), None))
        return rules.apply(parts.main if parts.test is None else parts.test)

    def labelled(self, data: Any) -> Batch:
        config = self.config.data
        if not config.is_raw:
            return self.preprocessing.encode(self.read(data), config)
        source = "the data"
        if isinstance(data, str | os.PathLike):
            source, data = os.fspath(data), raw.read_file(data, config)[-1]
        rows = self.preprocessing.encode_raw(source, data, config)
        raw.check_has_label(source, rows.labels)
        return rows


class SavedRun(SavedInputs):
    """A run's folder. Unless it is this user's or is `trusted`, no code that it names is run."""

    def __init__(self, folder: Path, overrides: Overrides = (), *, trusted: bool = False) -> None:
        if (folder / MANIFEST).exists():
            raise ConfigError(f"{folder} is an export, which can only predict. Pass the run.")
        if (folder / run_files.EXPORTED).exists():
            raise ConfigError(f"{folder} is an export for Transformers or PEFT. Pass the run.")
        if not (folder / CONFIG).is_file():
            raise ConfigError(f"{folder} is not a run: it has no {CONFIG}. Pass a run's folder.")
        if not (folder / PREPROCESSING).is_file():
            raise ConfigError(f"The run in {folder} saved no model. Train it again.")
        text = run_files.config_text(folder)  # Read once, so that what is checked is what is used.
        self.folder, self._is_trusted = folder, trusted or trust.is_own(text)
        self._stored = run_files.config_in(text, folder)
        config = run_files.config_in(text, folder, overrides)
        changes = differences(self._stored, config).items()
        keys = ("lora.", "quantize", *(["init."] if self._stored.model.is_language else []))
        if fixed := [how for key, how in changes if key.startswith(keys)]:
            raise ConfigError(
                f"These keys say what the weights in {folder} mean, so they cannot change: "
                f"{'; '.join(fixed)}. Remove the override."
            )
        super().__init__(with_precision(config), run_files.read_preprocessing(folder))

    def importing(self, *keys: str) -> contextlib.AbstractContextManager[None]:
        """A block that imports what these keys name."""
        if not self._is_trusted:
            trust.refuse_code(self.folder, user_code.named_by(self.config), keys)
        # Even with a built-in model, a folder on the path could stand in for Flax.
        return user_code.importing_from(self.config.python_path if self._is_trusted else ())

    @contextlib.contextmanager
    def model(self, features: np.ndarray | None = None) -> Iterator[tuple[Task, jv.State]]:
        """Yield the task for these `features`, and its trained state."""
        config, example = self.config, example_row(self.preprocessing)
        if not config.model.step:  # Nothing else uses the optimizer, whose code need not be run.
            config = config.model_copy(update={"optimizer": OptimizerConfig()})
        with self.importing("model.name", "model.step"):
            task = make_task(config, checks.exact_for(features, config, self.preprocessing))
            task.resume(lambda: [entry.spec for entry in retrying(self._entries).values()])
            if task.ignores_model(example):
                raise self._no_model()
            shapes = jax.eval_shape(jv.transform(task.predict).init, jax.random.key(0), example)
            state, saved = self.restore(shapes)
            # An override of a `model` key asks for another model.
            probe = task.probe(example) if saved and config.model == self._stored.model else None
            if probe and differ(saved, probe(state)):
                raise ConfigError(
                    f"{config.model.name} has changed since the run in {self.folder} was trained: "
                    "it computes other outputs from the saved weights. Undo the edit. Or train in "
                    f"another folder, with init.checkpoint={self.folder} to keep the weights."
                )
            yield task, state

    def restore(
        self, shapes: jv.State, part: Callable[[jv.State], jv.State] = lambda whole: whole
    ) -> tuple[jv.State, Any]:
        """The saved `part` of a state, and the reading of the task's probe beside it, if any."""
        room.check_variables(layout_of(shapes).specs.values())
        try:
            return retrying(lambda: self._restored(part(shapes)))
        finally:
            self._check_is_same_run()

    def _entries(self) -> dict[str, Entry]:
        return open_source(find_checkpoint(self.folder, prefer_best=True)).entries

    def _restored(self, shapes: jv.State) -> tuple[jv.State, Any]:
        """Restoring into shapes, not into initial values, puts the model on the device once."""
        path, specs = find_checkpoint(self.folder, prefer_best=True), layout_of(shapes).specs
        skipped = match(open_source(path).entries, specs.values()).skipped
        # Saved slots and counters go unused, and training may have drawn no random key.
        missing = tuple(name for name in skipped.missing if name != STREAM)
        if self.config.model.step and len(missing) == len(specs.keys() - {STREAM}) > 0:
            raise self._no_model()
        if problems := checkpoint.Skipped(missing, (), skipped.misshapen):
            raise ConfigError(f"The model is not the one that {self.folder} saved:\n{problems}")
        like = _with_stream(shapes) if STREAM in skipped.missing else shapes
        if path.name != BEST:
            state = (manager := checkpoint.Manager(path.parent)).restore(like, partial=_ignore)
            try:
                return state, checkpoint.metadata(manager.restored or path).get(OUTPUTS)
            except FileNotFoundError:  # The run has gone on, and dropped this checkpoint.
                raise Replaced(path) from None
        saved = checkpoint.metadata(path).get(OUTPUTS)
        state = checkpoint.restore(path, like, partial=_ignore)
        if checkpoint.metadata(path).get(OUTPUTS) != saved:  # The run has found a better model.
            raise Replaced(path)
        return state, saved

    def _no_model(self) -> ConfigError:
        return ConfigError(
            f"The run in {self.folder} has no model to use: its model.step never called the one "
            "that it was given. Read its variables with `jv.checkpoint.load`."
        )

    def _check_is_same_run(self) -> None:
        """Refuse a folder that a new run took over while it was read, as readers take no lock."""
        now = SavedRun(self.folder)
        if now.preprocessing != self.preprocessing or incompatible_changes(
            self._stored, now.config
        ):
            raise ConfigError(
                f"A new run replaced the one in {self.folder} while it was being read. Try "
                "again, or pass the earlier run, which is now in a folder named `previous` there."
            )

    def held_out(self) -> Any:
        """The rows or the stream that the run was scored on."""
        if (rows := rows_to_evaluate(self.config, self.from_own_files(self._prepared))) is None:
            raise ConfigError("The run's stream holds no batches out. Pass a file to evaluate on.")
        return rows

    def from_own_files(self, read: Callable[[], T]) -> T:
        """What `read` makes of the config's files. It must refuse all but the training rows."""
        data, stored = self.config.data, self._stored.data
        unasked = {data.path, data.test_path} & {stored.path, stored.test_path} - {None}
        return self._quietly(read) if unasked and not self._is_trusted else read()

    def _prepared(self) -> Prepared:
        data = prepare_again(self.config, self.preprocessing)
        if data.preprocessing != self.preprocessing:
            raise ConfigError(
                "The run's data has changed since it was trained, so its held-out rows are no "
                "longer known. Pass the file to evaluate on. If the file is the same, but its "
                "encoding was guessed, set data.encoding."
            )
        return data

    def _quietly(self, read: Callable[[], T]) -> T:
        """Another person's config may name any of this user's files, and messages quote cells.

        So nothing is told of a file unless it has the training rows, as their checksum shows.
        That does not cover a test file, which must lie beside them or in the run's folder.
        """
        data = self.config.data
        main, test = (Path(x).resolve() if x else None for x in (data.path, data.test_path))
        are_files = all(x.is_file() or x.is_dir() for x in (main, test) if x)
        is_near = (
            test is None
            or data.test_path != self._stored.data.test_path
            or test.is_relative_to(self.folder.resolve())
            or (main is not None and test.parent == main.parent)
        )
        if are_files and is_near:
            with contextlib.suppress(ConfigError), contextlib.redirect_stderr(io.StringIO()):
                return read()
        paths = " and ".join(filter(None, [data.path, data.test_path]))
        raise ConfigError(
            f"The run in {self.folder} does not have your signature, and {paths} cannot be shown "
            "to be its data, which may have changed or moved. Pass the file to evaluate on, or "
            f"{trust.FLAG}."
        )


def _ignore(skipped: checkpoint.Skipped) -> None:
    """What a restore skips has been checked before it."""


def _with_stream(shapes: jv.State) -> jv.State:
    """`shapes`, with a value for the stream of `next_key()`, and so for all of its small block."""
    stream = {STREAM: jv.transform(jv.next_key).init(jax.random.key(0))[STREAM]}
    arrays = (
        block.write(jnp.zeros(x.shape, x.dtype), stream) if STREAM in block.index else x
        for block, x in arrays_of(shapes).items()
    )
    return jv.State(layout_of(shapes), tuple(arrays))
