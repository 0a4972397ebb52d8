"""The command starts without what it does not need, and what it keeps changes no result."""

import os
import subprocess
import sys
import types

import numpy as np
import pytest

from jaxvars._command import caching
from tests.train.commands import ENVIRONMENT, read

REPORT = """
import sys
from jaxvars._command.cli import main
try:
    main(sys.argv[1:])
finally:
    print("imported:", *sorted({"flax", "jax", "pandas", "sklearn"} & set(sys.modules)))
"""


def imported_by(*arguments, **variables):
    command = [sys.executable, "-c", REPORT, *map(str, arguments)]
    done = subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True)
    return done.stdout.rpartition("imported:")[2].split(), done.stderr


@pytest.mark.parametrize(
    ("arguments", "error"), [("--help", ""), ("presets", ""), ("train digits stps=1", "'steps'?")]
)
def test_help_presets_and_a_config_error_import_no_jax(arguments, error):
    modules, said = imported_by(*arguments.split())
    assert (modules, said.split()[-1:]) == ([], error.split())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets the cache's folder as Linux does")
@pytest.mark.optimized
def test_a_repeated_run_compiles_nothing_and_gives_the_same_result(tmp_path):
    variables = {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": str(tmp_path)}

    def run(name):
        options = ["steps=50", "replicas=2", "--out", tmp_path / name]
        modules, said = imported_by("train", "digits", *options, **variables)
        assert not said
        return "sklearn" in modules, set(tmp_path.glob("jaxvars/programs/*-cache"))

    (first, programs), (second, programs_after) = run("first"), run("second")
    assert (first, second) == (True, False)
    assert programs == programs_after != set()
    assert read(tmp_path / "first") == read(tmp_path / "second")


@pytest.mark.parametrize(("size", "files", "kept"), [(35, 9, "345"), (99, 2, "45")])
def test_the_oldest_programs_are_dropped_at_both_ends_of_a_command_and_not_by_jax(
    tmp_path, monkeypatch, size, files, kept
):
    def add(numbers):
        for number in numbers:
            (path := programs / str(number)).write_bytes(bytes(10))
            os.utime(path, (number, number))

    values, at_exit = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": None}, []
    config = types.SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(caching, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setattr(caching.atexit, "register", lambda *call: at_exit.append(call))
    monkeypatch.setattr(caching.platformdirs, "user_cache_path", lambda _: tmp_path)
    for name, value in {"_folder": None, "_PROGRAM_BYTES": size, "_PROGRAM_FILES": files}.items():
        monkeypatch.setattr(caching, name, value)
    (programs := tmp_path / "programs").mkdir()
    add(range(6))
    caching.turn_on()
    assert sorted(os.listdir(programs)) == list(kept)
    assert "jax_compilation_cache_max_size" not in values  # Each write would scan the folder.
    add([6])
    ((function, folder),) = at_exit
    function(folder)
    assert sorted(os.listdir(programs)) == [*kept[1:], "6"]


def test_a_result_is_kept_only_for_its_own_inputs_and_while_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_folder", tmp_path)

    def kept(key, value):
        return caching.from_sklearn(lambda: [np.full(99, value)], b"%d" % key)[0][0]

    assert [kept(1, 5), kept(1, 6)] == [5, 5]
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(np.full(99, 5).tobytes(), np.full(99, 7).tobytes()))
    assert kept(1, 8) == 8
    assert [kept(key, key) for key in range(2, 300)] == list(range(2, 300))  # They share files.
    assert len(list(tmp_path.iterdir())) <= 256
