"""Telling this user's runs from other people's, whose configs may name any code to import.

Training signs the config that it stores, with a secret that only this user can read. The
signature moves with the folder, and nobody else can make one. Nothing here imports JAX.
"""

import contextlib
import hmac
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from jaxvars._command.config import loading
from jaxvars._command.config.schema import Config
from jaxvars._command.config.user_code import named_by
from jaxvars._command.runs import migrations
from jaxvars._storage.files import write_whole
from jaxvars._storage.locks import holding
from jaxvars._support.reported import ConfigError

CONFIG = "config.resolved.yaml"
FLAG = "pass --trust, or `trust=True` in Python"

#: Only the seal may come before the signature, which covers all that follows it.
_SIGNED = re.compile(r"(?:# crc32: [\w ()]*\n)?# signature: (\w+)\n(.*)", re.ASCII | re.DOTALL)
_SECRET_BYTES = 32


def signed(text: str) -> str:
    """`text` under this user's signature, or as it is if there is nowhere to keep a secret."""
    with contextlib.suppress(OSError):
        return f"# signature: {_signature(_secret() or _new_secret(), text)}\n{text}"
    return text


def is_own(text: str) -> bool:
    """Whether this user's training wrote the text of a config, which has not changed since."""
    parts, secret = _SIGNED.fullmatch(text), _secret()
    return bool(parts and secret and hmac.compare_digest(parts[1], _signature(secret, parts[2])))


def refuse_code(folder: Path, settings: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Raise if any of `keys` is among these `settings` of a run that is not trusted."""
    if named := [f"{key}={settings[key]!r:.80}" for key in keys if settings.get(key)]:
        raise ConfigError(
            f"The run in {folder} needs code to be imported ({', '.join(named)}), and its config "
            "does not have your signature: another user, machine or release trained it, or it was "
            f"edited. If you have read {CONFIG} and trust what it names, {FLAG}."
        )


def config_to_train(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: loading.Overrides, trust: bool
) -> Config:
    """Like `loading.load`, but `source` may also be a config that a run has stored."""
    if isinstance(source, Mapping) or not (path := Path(source)).is_file():
        return loading.load(source, overrides)
    text, is_in_run = loading.read(str(path)), path.name == CONFIG
    read = (
        migrations.config_values if is_in_run or migrations.is_stored(text) else loading.values_in
    )
    config = loading.build(read(text, str(path)), path.parent, overrides)
    if is_in_run and not (trust or is_own(text)):
        # A folder on the path can stand in for any module, and a scheduler sends code to run.
        more = {"python_path": config.python_path, "ps.scheduler": config.ps.scheduler}
        refuse_code(path.parent, settings := named_by(config) | more, settings)
    return config


def _signature(secret: bytes, text: str) -> str:
    return hmac.new(secret, text.encode(), "sha256").hexdigest()


def _secret_file() -> Path:
    return platformdirs.user_state_path("jaxvars") / "private" / "secret"


def _secret() -> bytes | None:
    with contextlib.suppress(OSError):
        if len(secret := _secret_file().read_bytes()) == _SECRET_BYTES:
            return secret
    return None


def _new_secret() -> bytes:
    (file := _secret_file()).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with holding(file.parent, timeout=10):  # Two first runs must agree on it.
        if (secret := _secret()) is None:
            write_whole(file, secret := secrets.token_bytes(_SECRET_BYTES))
            file.chmod(0o600)
    return secret
