"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import dataclasses
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CONFIG, GENERATION, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
INDEX, SHARDS = f"{WEIGHTS}.index.json", "model*-of-*.safetensors"
ADAPTER, WEIGHT_FILES = "adapter_config.json", (WEIGHTS, INDEX, SHARDS)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "vocab.json", "merges.txt", "tokenizer.model"),
    "additional_chat_templates/*.jinja",
)


@dataclasses.dataclass(frozen=True)
class Repository:
    """A folder with a model. One that comes from the Hub has a `revision`."""

    name: str
    folder: Path
    revision: str | None = None

    @classmethod
    def find(cls, name: str | os.PathLike[str], revision: str | None) -> "Repository":
        """The folder of that name, or else the Hub's model, of which only the config is fetched."""
        path = Path(name).expanduser()
        is_path = not isinstance(name, str) or name.startswith((".", "/", "~")) or path.exists()
        if not is_path:
            folder = _download(str(name), revision, [CONFIG, ADAPTER])
            return cls(str(name), folder, folder.name)
        if not path.is_dir():
            raise FileNotFoundError(
                f"There is no folder {path}. Pass the folder that has the model's {CONFIG}, or a "
                "name on the Hub, such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
            )
        if revision is not None:
            raise ValueError(f"{path} is a folder, so it has no revision {revision!r}.")
        return cls(str(path.resolve()), path.resolve())

    def fetch(self) -> None:
        """Download the rest. Code and pickles are never among it."""
        if self.revision:
            _download(self.name, self.revision, [GENERATION, *WEIGHT_FILES, *TOKENIZER_FILES])

    def files(self, *patterns: str) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.folder.glob(pattern))]

    def config(self) -> dict[str, Any]:
        if self.files(ADAPTER):  # Beside a model too, since Transformers would apply it.
            raise ValueError(
                f"{self.name} has an adapter. Pass a whole model, without {ADAPTER}, such as a "
                "run's export for Transformers. In Python, `LoRA.load` reads an adapter."
            )
        if not self.files(CONFIG):
            raise FileNotFoundError(f"{self.name} has no {CONFIG}, so it is not a model.")
        return settings_in(self.folder / CONFIG)

    def weights(self) -> Path:
        """What to pass to a reader of checkpoints."""
        if (self.folder / INDEX).exists():
            return self.folder
        if (self.folder / WEIGHTS).exists():
            return self.folder / WEIGHTS
        if self.files(SHARDS):
            raise FileNotFoundError(f"{self.name} has shards, but not their {INDEX}. Copy it too.")
        unfinished = "If its download was cut short, try again online. " if self.revision else ""
        raise FileNotFoundError(
            f"{self.name} has neither {WEIGHTS} nor {INDEX}. {unfinished}If its weights are a "
            "pickle, whose loading can run code, convert them with Transformers' `save_pretrained`."
        )

    def identity(self) -> str:
        """A phrase that differs whenever the model may."""
        if self.revision:
            return f"{self.name} at revision {self.revision}"
        files = self.files(CONFIG, *WEIGHT_FILES)
        stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
        return f"{self.name} in the version {zlib.crc32(repr(stamps).encode()):08x}"


def settings_in(file: Path) -> dict[str, Any]:
    """The content of a JSON file, if there is one."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}. Copy or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object. Copy or download it again.")
    return content


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        from huggingface_hub import errors, snapshot_download, utils
    except ImportError:
        raise ImportError(
            f"To download {name}, install the extra: pip install 'jaxvars[language]'"
        ) from None

    class LateBar(utils.tqdm):
        """It does not show for files that are in the cache."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "delay": 2})

    try:
        options: Any = {"revision": revision, "allow_patterns": list(patterns)}
        return Path(snapshot_download(name, tqdm_class=LateBar, **options))
    except errors.GatedRepoError:
        why = "It is gated. Accept its terms on the Hub, and log in with `hf auth login`."
    except errors.RevisionNotFoundError:
        why = f"It has no revision {revision!r}."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        why = "No folder or public model has that name. Check it, or log in with `hf auth login`."
    except errors.LocalEntryNotFoundError:
        why = "It is not in the cache, and the Hub cannot be reached or has refused. Check the "
        why += "name and the connection, or pass a folder."
    except errors.HfHubHTTPError as error:
        why = f"The Hub says: {str(error).strip().splitlines()[0]}"
    raise OSError(f"Cannot get the model {name!r}. {why}")
