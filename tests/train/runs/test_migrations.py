"""A stored run is read through the changes that later formats made."""

import json
import pathlib

import pytest

import jaxvars as jv
from jaxvars._command.config import loading
from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import VERSION, prepare_for
from jaxvars._command.runs import migrations, run_files
from jaxvars._command.runs.migrations import Changes, Format
from jaxvars._command.runs.saved_run import SavedInputs
from jaxvars._tables.keys import DataConfig

DATA = pathlib.Path(__file__).parents[2] / "data"


@pytest.fixture
def next_format(monkeypatch):
    number = max(migrations.FORMATS) + 1
    return lambda **changes: monkeypatch.setitem(migrations.FORMATS, number, Format(**changes))


def test_every_format_has_its_entry():
    assert list(migrations.FORMATS) == list(range(2, VERSION + 1))


def test_a_stored_config_outlives_a_removed_and_a_renamed_key(tmp_path, next_format):
    text = (DATA / "run-v1" / run_files.CONFIG).read_text()
    text = text.replace("  dropout: 0.2", "  drop_rate: 0.2") + "eval.verbose: true\n"
    (tmp_path / run_files.CONFIG).write_text(text)
    with pytest.raises(jv.train.ConfigError, match="Unknown key"):
        run_files.read_config(tmp_path)
    next_format(config=Changes(removed=["eval.verbose"], renamed={"model.drop_rate": "dropout"}))
    assert run_files.read_config(tmp_path).model.dropout == 0.2


def test_a_stored_config_keeps_its_meaning_when_a_default_changes(monkeypatch):
    class Data(DataConfig):
        features: str = "auto"

    class Later(Config):
        data: Data = Data()

    monkeypatch.setattr(loading, "validate", Later.model_validate)
    assert loading.load(DATA / "run-v1" / run_files.CONFIG).data.features == "auto"
    assert run_files.read_config(DATA / "run-v1").data.features == "plain"


def test_a_change_applies_only_to_configs_from_before_it(tmp_path, next_format):
    (before := tmp_path / "before").mkdir()
    run_files.write_config(before, Config(seed=3))
    next_format(config=Changes(removed=["seed"]))
    run_files.write_config(tmp_path, Config(seed=3))
    assert [run_files.read_config(x).seed for x in (before, tmp_path)] == [0, 3]


def test_a_config_of_a_later_format_asks_for_an_upgrade(tmp_path, next_format, monkeypatch):
    next_format()
    run_files.write_config(tmp_path, Config())
    monkeypatch.undo()
    with pytest.raises(jv.train.ConfigError, match="Upgrade jaxvars"):
        run_files.read_config(tmp_path)


def test_a_stored_run_and_one_that_starts_from_it_decode_files_as_it_did(tmp_path):
    # The released guess took short Russian words for Western text, and models learnt those.
    rows = "".join(f"{i % 7},{['да', 'нет'][i % 2]},{['no', 'yes'][i % 2]}\n" for i in range(40))
    (path := tmp_path / "rows.csv").write_bytes(f"size,colour,ripe\n{rows}".encode("cp1251"))
    config = loading.load("table", [f"data.path={path}", "data.label=ripe"])
    stored = run_files.read_preprocessing(DATA / "run-v1")

    def read(preprocessing):
        run_files.write_preprocessing(tmp_path, preprocessing)
        table = SavedInputs(config, run_files.read_preprocessing(tmp_path)).read(path)
        return table.columns[1].texts()

    assert read(prepare_for(config).preprocessing) == ["да", "нет"]
    assert read(stored) == read(prepare_for(config, stored).preprocessing) == ["äà", "íåò"]


def test_a_stored_preprocessing_outlives_a_renamed_field(tmp_path, next_format):
    values = json.loads((DATA / "run-v1" / run_files.PREPROCESSING).read_text())
    for column in values["features"]["columns"]:
        column["title"] = column.pop("name")
    (tmp_path / run_files.PREPROCESSING).write_text(json.dumps(values))
    next_format(preprocessing=Changes(renamed={"features.columns.*.title": "name"}))
    read = run_files.read_preprocessing(tmp_path)
    assert (read.version, read.names) == (1, ["size", "colour"])
