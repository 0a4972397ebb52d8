"""The examples in the README and the manual run, and every export is documented."""

import inspect
import json
import pathlib
import re
import sys

import pytest

import jaxvars as jv
from docs import check_site
from jaxvars._command.cli import main
from jaxvars._command.config.schema import keys_of
from tests.public_names import exports, public_objects

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
#: Its example is not a script, but a module for the command to import.
CONFIG_PAGE = ROOT / "docs" / "command.md"


def examples(path, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


SCRIPTS = [page for page in PAGES if examples(page) and page != CONFIG_PAGE]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
@pytest.mark.slow_after_first
def test_examples_run_and_their_assertions_hold(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    code = "\n".join(examples(path))
    assert "assert " in code
    exec(compile(code, str(path), "exec"), {"__name__": "example"})


@pytest.mark.slow
def test_the_config_pages_own_model_and_step_train_through_its_config(tmp_path, request):
    (module,), (config,) = examples(CONFIG_PAGE), examples(CONFIG_PAGE, "yaml")
    (tmp_path / "mine.py").write_text(module)
    (tmp_path / "mine.yaml").write_text(config)
    request.addfinalizer(lambda: sys.modules.pop("mine", None))

    def train(name, *overrides):
        out = tmp_path / name
        assert main(["train", str(tmp_path / "mine.yaml"), *overrides, "--out", str(out)]) == 0
        return json.loads((out / "result.json").read_text())["metrics"]

    hinge = train("hinge")
    assert hinge["accuracy"] > 0.9
    weights = jv.checkpoint.load(tmp_path / "hinge/checkpoints/ckpt-100")
    assert weights["model/kernel"].shape == (64, 10)
    # The command's own step would reach such an accuracy too, but by other weights.
    assert train("default", "model.step=null")["loss"] != pytest.approx(hinge["loss"], rel=0.01)


def test_every_public_name_has_a_docstring():
    assert sorted(name for name, value in public_objects() if not inspect.getdoc(value)) == []


def test_every_export_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert [name for name, _ in exports() if name.rpartition(".")[2] not in words] == []


def test_every_config_key_is_in_the_manual():
    text = " ".join(page.read_text() for page in PAGES)
    assert [key for key in keys_of() if f"`{key}" not in text] == []


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"],
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def fake_site(folder, without=None, head=""):
    """A site whose reference has an anchor, named as Sphinx names them, for each public object."""
    anchors = [
        "module-" * inspect.ismodule(value) + name.replace("jv.", "jaxvars.", 1)
        for name, value in public_objects()
    ]
    body = "".join(f'<dt id="{anchor}"></dt>' for anchor in anchors if anchor != without)
    (folder / "reference").mkdir()
    (folder / "reference/all.html").write_text(head + body)
    return folder


@pytest.mark.parametrize(
    "name", ["jaxvars.scan", "jaxvars.optim.Adam.minimize", "Transformed.init"]
)
def test_the_site_check_finds_a_name_that_the_reference_lacks(tmp_path, name):
    found = check_site.problems(fake_site(tmp_path, without=name))
    assert found == [f"{name} has no entry in the reference."]


def test_the_site_check_finds_what_is_loaded_from_another_host_but_allows_links(tmp_path):
    head = '<script src="https://example.org/a.js"></script><a href="https://example.org/b">b</a>'
    (tmp_path / "fonts.css").write_text('@import "//example.org/c.css"; p {mask: url(own.svg)}')
    assert check_site.problems(fake_site(tmp_path, head=head)) == [
        "The site loads //example.org/c.css.",
        "The site loads https://example.org/a.js.",
    ]
