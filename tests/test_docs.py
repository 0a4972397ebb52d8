"""The examples in the README and the manual run, and every export is documented."""

import pathlib
import re

import pytest

from jaxvars._train.config.schema import keys_of
from tests.test_public_api import exports

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


@pytest.mark.parametrize("path", list(filter(examples, PAGES)), ids=lambda path: path.name)
def test_examples_run_and_their_assertions_hold(path):
    code = "\n".join(examples(path))
    assert "assert " in code
    exec(compile(code, str(path), "exec"), {"__name__": "example"})


def test_every_export_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert [name for name, _ in exports() if name.rpartition(".")[2] not in words] == []


def test_every_config_key_is_in_the_manual():
    text = " ".join(page.read_text() for page in PAGES)
    assert [key for key in keys_of() if f"`{key}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
