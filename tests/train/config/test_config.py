"""Reading and checking configs."""

import jax
import pytest

from jaxvars._command.cli import main
from jaxvars._command.config import user_code
from jaxvars._command.config.loading import as_yaml, load, presets

TEXT = "# Größe\nsteps: 7\noptimizer:\n  learning_rate: 1e-3\n"


def test_every_preset_is_valid():
    sources = {name: load(name).data.name for name in presets()}
    assert sources.items() >= {"digits": "digits", "table": "file"}.items()


def test_a_resolved_config_reads_back_the_same(tmp_path):
    overrides = ["data.label=1e3", "data.ignore=[2024, 'no', é]", "data.decimal=,", "data.path=a b"]
    config = load("table", overrides)
    assert (config.data.label, config.data.ignore) == ("1e3", ["2024", "no", "é"])
    (tmp_path / "run.yaml").write_text(as_yaml(config))
    assert load(tmp_path / "run.yaml") == config


def test_presets_are_listed_and_printed(capsys, tmp_path):
    assert main(["presets"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(presets())
    assert main(["presets", "table"]) == 0
    (tmp_path / "mine.yaml").write_text(capsys.readouterr().out)
    assert load(tmp_path / "mine.yaml") == load("table")


def test_overrides_reach_nested_keys():
    config = load("digits", ["model.hidden=[8, 4]", "optimizer.learning_rate=2e-2", "seed=3"])
    assert (config.model.hidden, config.optimizer.learning_rate, config.seed) == ([8, 4], 0.02, 3)
    assert config.optimizer.schedule == load("digits").optimizer.schedule == "cosine"


def test_dotted_keys_mappings_and_leading_zeros_mean_what_they_look_like(tmp_path):
    (tmp_path / "run.yaml").write_text("optimizer.schedule: cosine\nbatch_size: 064\n")
    config = load(str(tmp_path / "run.yaml"), ["optimizer={name: sgd}"])
    assert (config.optimizer.schedule, config.optimizer.name, config.batch_size) == (
        "cosine",
        "sgd",
        64,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "run.yaml"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    config = load(str(path))
    assert (config.steps, config.optimizer.learning_rate) == (7, 0.001)


def refusal(capsys, tmp_path, *arguments):
    out = tmp_path / "out"
    assert main(["train", *arguments, "--out", str(out)]) == 2
    assert not out.exists()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("replcas=2", "Unknown key 'replcas'. Did you mean 'replicas'?"),
        ("optimiser.name=sgd", "'optimiser.name'. Did you mean 'optimizer.name'?"),
        ("learning_rate=0.1", "Did you mean 'optimizer.learning_rate'?"),
        ("steps=many", "Bad value 'many' for 'steps'"),
        ("steps=1:30", "Bad value '1:30' for 'steps'"),
        ("lr=0.1", "Did you mean 'optimizer.learning_rate'?"),
        ("batch_size=100000000000000", "'batch_size'"),
        ("steps=true", "Bad value True for 'steps'"),
        ("replicas=0", "Bad value 0 for 'replicas'"),
        ("optimizer.learning_rate=.nan", "'optimizer.learning_rate'"),
        ("optimizer=sgd", "'optimizer' is a section"),
        ("model.hidden=[8", "not valid YAML"),
        ("steps", "Expected key=value"),
        ("data.holdout=0.001", "data.holdout=0.001 leaves"),
        ("model.name=cnm", "Did you mean 'cnn'?"),
        ("model.name=nowhere:net", "there is no module 'nowhere'"),
        ("optimizer.name=optax:lmab", "Did you mean 'lamb'?"),
        ("optimizer.loss_scale=big", "Bad value 'big' for 'optimizer.loss_scale'"),
        ("eval.metric=acuracy", "Did you mean 'accuracy'?"),
        ("eval.patience=2", "needs eval.every"),
        ("data.path=x.csv", "x.csv: No such file"),
        ("model.name=gmm", "Set batch_size=all"),
        ("processes=2", "must be a multiple"),
        ("a." * 99 + "b=1", "nested more than"),
        ("replicas=5", "only 4 cpu device"),
    ],
)
def test_a_bad_override_exits_2_and_names_the_key(capsys, tmp_path, override, message):
    jax.devices()  # Until JAX has started, the command makes as many CPU devices as it needs.
    assert message in refusal(capsys, tmp_path, "digits", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nsteps: 2\n", "line 2 is not valid YAML: the key 'steps' appears twice"),
        ("", "holds nothing"),
        ("model:\n\tname: mlp\n", "spaces, not tabs"),
        ("seed:\xa01\nsteps: 2\n", "non-breaking spaces"),
        ('steps: "many"\n', "Bad value 'many' for 'steps'"),
        ("model.name: mlp\nmodel: {name: mlp}\n", "'model.name' is set twice"),
        ("- steps\n", "must hold lines of `key: value`"),
        ("steps: !!python/name:os.getcwd\n", "not valid YAML"),
        ("steps: &a 1\nseed: *a\n", "aliases are not supported"),
        ("steps: " + "[" * 99, "nested more than"),
        ("seed: 2020-13-45", "not valid YAML"),
        ("\0", "not valid YAML"),
        pytest.param("hooks: [" + "1, " * 10**5 + "]", "more than 10000", id="long"),
        pytest.param("#" * 2**21, "larger than a config may be", id="huge"),
    ],
)
def test_a_bad_file_exits_2_and_says_why(capsys, tmp_path, text, message):
    path = tmp_path / "bad.yaml"
    path.write_text(text)
    assert message in refusal(capsys, tmp_path, str(path))


def test_an_unknown_preset_suggests_the_nearest(capsys, tmp_path):
    assert "Did you mean 'digits'?" in refusal(capsys, tmp_path, "digit")


def test_a_function_is_found_in_a_module_whose_name_starts_with_a_digit(tmp_path):
    (tmp_path / "trials").mkdir()
    (tmp_path / "trials/01_baseline.py").write_text("def make(): return 7")
    with user_code.importing_from([str(tmp_path)]):
        assert user_code.call("model.name", "trials.01_baseline:make") == 7


def test_a_quoted_number_is_a_number_unless_the_key_takes_text():
    given = {"steps": "20", "optimizer.learning_rate": "1e-3", "model.hidden": ["8"]}
    config = load({**given, "data.scale": "false", "data.label": "007"})
    assert (config.steps, config.optimizer.learning_rate, config.model.hidden) == (20, 0.001, [8])
    assert (config.data.scale, config.data.label) == (False, "007")
