"""The examples in the README, the manual and the notebooks run, and every export is documented."""

import json
import pathlib
import re

import pytest

import jaxvars as jv
from jaxvars._train.schema import keys_of

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(path):
    if path.suffix == ".ipynb":
        cells = json.loads(path.read_text())["cells"]
        code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        # The test process has its devices already.
        return [re.sub(r".*jax_num_cpu_devices.*", "", cell) for cell in code]
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "path",
    list(filter(examples, [*PAGES, *ROOT.glob("notebooks/*.ipynb")])),
    ids=lambda path: path.name,
)
def test_examples_run_and_their_assertions_hold(path):
    code = "\n".join(examples(path))
    assert "assert " in code
    exec(compile(code, str(path), "exec"), {"__name__": "example"})


def test_every_export_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    modules = (
        jv,
        jv.optim,
        jv.optim.schedules,
        jv.metrics,
        jv.creators,
        jv.checkpoint,
        jv.train,
        jv.recipes,
    )
    assert {name for module in modules for name in module.__all__} <= words


def test_every_config_key_is_in_the_manual():
    text = " ".join(page.read_text() for page in PAGES)
    assert [key for key in keys_of() if f"`{key}" not in text] == []
