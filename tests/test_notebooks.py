"""The notebooks run in a real kernel, and are saved with clean outputs."""

import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def outputs_of(cells):
    return [output for cell in cells for output in cell.outputs]


def has_plot(outputs):
    return any("image/png" in output.get("data", {}) for output in outputs)


def test_there_are_notebooks():
    assert NOTEBOOKS


@each_notebook
@pytest.mark.slow
def test_every_cell_runs_twice(path, tmp_path):
    sources = [cell.source for cell in code_cells(path) for _ in range(2)]
    sources.append(sources[0])  # The set-up again, now that JAX has computed.
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
    # With no folders to search, "python3" is this interpreter, whatever kernels are installed.
    manager = AsyncKernelManager(
        kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), ip="127.0.0.1"
    )
    assert manager.kernel_spec.argv[0] == sys.executable
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    env["IPYTHONDIR"] = str(tmp_path / "ipython")
    env.pop("MPLBACKEND", None)  # The kernel then draws inline.

    client = NotebookClient(notebook, km=manager, timeout=600, startup_timeout=600)
    client.execute(env=env, cwd=str(tmp_path), cleanup_kc=True)
    assert has_plot(outputs_of(notebook.cells))


@each_notebook
def test_it_is_saved_after_one_clean_run(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = outputs_of(cells)
    assert has_plot(outputs)
    for output in outputs:
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        data = output.get("data", {})
        assert len(data.get("image/png", "")) < 100_000
        text = output.get("text", "") + data.get("text/plain", "") + data.get("text/html", "")
        assert not re.search(r"/(tmp|home|Users)/|ipykernel_|site-packages", text)


@each_notebook
def test_its_links_lead_to_files(path):
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "markdown":
            for target in re.findall(r"\]\((?!https?:)([^)#]+)", cell.source):
                assert (path.parent / target).exists()
