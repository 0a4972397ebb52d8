"""A job that is too large is refused with its sizes, and never hangs or aborts."""

import gzip
import io
import subprocess
import sys
import zipfile

import jax.numpy as jnp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest

import jaxvars as jv
from jaxvars._command.data.preparing import prepare
from jaxvars._command.runs import training
from jaxvars._support import memory
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading import table
from tests.train.commands import ENVIRONMENT, train

# The cap is set above what the imports took, which grows with the machine's number of cores.
CAPPED = """
import resource, sys, psutil
from jaxvars._command.cli import main
cap = psutil.Process().memory_info().vms + int(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
sys.exit(main(sys.argv[2:]))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")


def capped(folder, gigabytes, *overrides):
    """The status and the last line of the command, run with little memory."""
    command = [sys.executable, "-c", CAPPED, str(gigabytes * 10**9), "train", "digits", *overrides]
    command.append(f"--out={folder / 'run'}")
    environment = {**ENVIRONMENT, "MALLOC_ARENA_MAX": "2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr.splitlines()[-1]


@on_linux
@pytest.mark.slow
@pytest.mark.optimized
def test_a_huge_model_exits_1_with_its_sizes(tmp_path):
    status, message = capped(tmp_path, 4, "model.hidden=[20000,20000]")
    assert status == 1
    assert "need 4.8 GB" in message  # 401.5 million weights of 4 bytes, and Adam's two slots.
    assert "model/Dense_1/kernel [20000, 20000]" in message


@on_linux
@pytest.mark.slow
def test_a_gzip_bomb_is_refused_by_name(tmp_path):
    (bomb := tmp_path / "bomb.gz").write_bytes(gzip.compress(b"0" * 10**7) * 300)
    status, message = capped(tmp_path, 1, f"data.path={bomb}")
    assert status == 2
    assert "bomb.gz is too large" in message
    assert "the limit is" in message


@on_linux
@pytest.mark.parametrize(
    ("overrides", "status", "reason"),
    [
        ("replicas=1024", 2, "replicas=1024 puts 1024 CPU devices in a process, but the limit is"),
        ("replicas=256", 1, "256 replicas would need 6.4 GB"),
    ],
)
@pytest.mark.slow
@pytest.mark.optimized
def test_too_many_replicas_are_refused(tmp_path, overrides, status, reason):
    found, message = capped(tmp_path, 4, overrides)
    assert found == status
    assert reason in message


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("batch_size=1000000", "A batch of 1000000 rows would need 260 MB"),
        (
            "batch_size=20000 model.hidden=[2000] replicas=2 memory=9GB",
            "a step on 20000 rows would need",
        ),
    ],
)
@pytest.mark.slow
@pytest.mark.optimized
def test_a_huge_batch_exits_1(tmp_path, capsys, monkeypatch, overrides, reason):
    monkeypatch.setattr(memory, "free", lambda: 10**8)
    assert train(tmp_path, *overrides.split()) == 1
    assert reason in capsys.readouterr().err


@pytest.mark.optimized
def test_an_evaluation_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 10**6)
    mean, data = jv.metrics.Mean(), jv.train.Dataset(np.ones((2000, 2), np.float32), 2000)
    evaluate = jv.train.Evaluator(lambda x, _: mean.update((x @ x.T).sort()[:, 0]), data, [mean])
    with pytest.raises(MemoryError, match="Evaluating 2000 rows at once"):
        evaluate(jv.Store().state)


def test_more_processes_than_fit_are_not_started(tmp_path, capsys, monkeypatch):
    small = memory.psutil.virtual_memory()._replace(total=10**8)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: small)
    monkeypatch.delattr("jaxvars._command.runs.launcher.subprocess")
    assert train(tmp_path, "replicas=4", "processes=4") == 1
    assert "processes=4 would need" in capsys.readouterr().err


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pa.table(columns), file := io.BytesIO(), store_schema=False)
    return file.getvalue()


def prepared(tmp_path, content, **options):
    (tmp_path / "rows").write_bytes(content)
    path = str(tmp_path / "rows")
    return prepare(DataConfig(name="file", path=path, label="y", holdout=0.0, **options))


LABELS = np.arange(5000, dtype=np.int8) % 2
#: Each is small as a file, and over 50 kB once it is unpacked or encoded.
PACKED = {
    "gzip": gzip.compress(b"x,y\n" + b"1000000000,0\n2000000000,1\n" * 2500),
    "npz": npz(x=np.ones((5000, 2)), y=LABELS),
    "gzipped npz": gzip.compress(npz(x=np.ones((5000, 2)), y=LABELS)),
    "npz of columns": npz(x=LABELS, y=LABELS),
    "Parquet": parquet(x=LABELS, y=LABELS),
    "one-hot": b"x,y\n" + b"".join(b"c%d,%d\n" % (i % 100, i % 2) for i in range(5000)),
}


@pytest.mark.parametrize("form", PACKED)
def test_data_over_the_limit_is_refused_until_the_key_raises_it(tmp_path, form):
    assert len(PACKED[form]) < 50_000
    with pytest.raises(ConfigError, match=r"rows is too large.*data\.max_gb=5e-05"):
        prepared(tmp_path, PACKED[form], max_gb=5e-5)
    assert len(prepared(tmp_path, PACKED[form], max_gb=0.01).train.features) == 5000


def test_text_that_would_fill_the_memory_when_parsed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 10**6)
    with pytest.raises(ConfigError, match="the limit is the 1 MB that is free"):
        prepared(tmp_path, b"x,y\n" + b"1,0\n2,1\n" * 10_000)


def test_an_array_whose_header_lies_is_refused_by_name(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**8)}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive, archive.open("x.npy", "w") as x:
        np.lib.format.write_array_header_1_0(x, header)
    with pytest.raises(ConfigError, match="rows is too large"):
        prepared(tmp_path, file.getvalue())


def test_a_long_text_that_parquet_stores_once_is_not_written_out_for_every_row(tmp_path):
    texts = pa.DictionaryArray.from_arrays(LABELS, ["a" * 20_000, "b"])
    content, default = parquet(x=texts, y=LABELS), pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(default))
    try:
        x = prepared(tmp_path, content).train.features
    finally:
        pa.set_memory_pool(default)
    assert x.argmax(1).tolist() == LABELS.tolist()
    assert 0 < pool.max_memory() < 5 * 10**6  # Written out, it is 50 MB.


def test_the_work_on_a_wide_table_grows_with_its_columns(tmp_path, monkeypatch):
    class Name(str):
        def __eq__(self, other):
            comparisons.append(other)
            return str(self) == other

        __hash__ = str.__hash__

    of = table.Column.of
    monkeypatch.setattr(table.Column, "of", lambda name, cells: of(Name(name), cells))
    counts = []
    for width in (50, 800):
        comparisons, names = [], [f"c{i}" for i in range(width)]
        rows = [[*names, "y"], ["0"] * (width + 1), ["1"] * (width + 1)]
        x = prepared(tmp_path, "\n".join(map(",".join, rows)).encode()).train.features
        assert x.tolist() == [[-1] * width, [1] * width]
        counts.append(len(comparisons))
    assert 0 < counts[1] <= 16 * counts[0]


@pytest.mark.skipif(not psutil.LINUX, reason="needs control groups")
@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_the_limit_of_a_container_or_a_slurm_job_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    needed = psutil.swap_memory().total + 2**20
    (tmp_path / file).write_text("1000\n")
    with pytest.raises(MemoryError, match="A model would need"):
        memory.require(needed, "A model", "")
    (tmp_path / file).write_text("max\n")
    assert memory.free() > 2**20


def test_an_allocation_that_xla_refuses_is_reported_as_memory_running_out(
    tmp_path, capsys, monkeypatch
):
    def allocate(*_, **__):
        jnp.zeros(2**58, "uint8").block_until_ready()  # More than any address space holds.

    monkeypatch.setattr(training, "fit", allocate)
    assert train(tmp_path) == 1
    assert "memory ran out" in capsys.readouterr().err
