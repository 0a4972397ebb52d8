"""Which slots are stored in 8 bits, and how states move between 8 and 32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import KEY
from tests.optim.slot_bits.references import (
    RATE,
    adagrad,
    adam,
    by_jaxvars,
    by_numpy,
    error,
    in_codes,
    noisy,
    same_bits,
    stepping,
)
from tests.servers.programs import launch
from tests.train.commands import read, train

IDS = np.array([3, 7, 11])


def test_small_arrays_and_complex_ones_keep_their_floats():
    def loss():
        def layer(x, _):
            return x + jv.get_variable("gain", 2048).sum(), None

        x = jv.get_variable("square", (64, 64)).sum() + jv.get_variable("large", (17, 256)).sum()
        x += jv.get_variable("complex", (17, 256), jnp.complex64).sum().real
        return jv.scan_layers("layers", layer, x, length=4)[0]

    step = jv.transform(lambda: jv.optim.Adam(slot_bits=8).minimize(loss))
    assert in_codes(jax.eval_shape(step.init, KEY)) == 2 * 17 * 65


@pytest.mark.parametrize(
    ("shape", "blocks"),
    [((100, 576), 300), ((100, 171), 100), ((100, 170), 67), ((100, 341), 134), ((800, 8), 25)],
)
def test_rows_are_padded_to_whole_blocks_unless_that_adds_more_than_half(shape, blocks):
    step = stepping(jv.optim.SGD(RATE, 0.9, slot_bits=8))
    assert in_codes(jax.eval_shape(step.init, KEY, np.zeros(shape, np.float32))) == blocks * 65


@pytest.mark.slow
def test_a_step_reads_rows_and_values_of_a_slot_without_its_padding():
    optimizer, gradient = jv.optim.SGD(RATE, 0.9, slot_bits=8), noisy(1, 20, 576)[0]

    def step():
        w = jv.get_variable("w", gradient.shape)
        optimizer.apply_gradients({"w": gradient})
        slot = optimizer.get_slot(w, "momentum").read_value()
        return slot[IDS], slot[IDS, 570]

    step = jv.transform(step)
    rows, values = jax.jit(step.apply)(step.init(KEY))[0]
    assert error(rows, gradient[IDS]) < 0.05
    assert error(values, gradient[IDS, 570]) < 0.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jv.optim.Adam(slot_bits=4), "slot_bits must be 8"),
        (lambda: jv.optim.RMSProp(0.1, centered=True, slot_bits=8), "Centered RMSProp cannot"),
        (lambda: jv.optim.Shampoo(0.1, slot_bits=8), "Shampoo cannot"),
        (
            lambda: stepping(
                jv.optim.Adam(slot_bits=8), synchronization="on_read", trainable=True
            ).init(KEY, np.zeros(5000, np.float32)),
            "'w' cannot have slot_bits=8: it is on_read",
        ),
    ],
)
def test_what_rounding_would_spoil_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
def test_a_slot_takes_floats_from_outside_even_under_strict_promotion():
    values = np.geomspace(1e-8, 1, 20 * 256, dtype=np.float32).reshape(256, 20).T
    with jax.numpy_dtype_promotion("strict"):
        state = stepping(jv.optim.Adam(slot_bits=8)).init(KEY, values)
        state = state.replace({"optimizer/w/v": values, "optimizer/w/m": -(values**0.5)}).to_dict()
    np.testing.assert_allclose(state["optimizer/w/v"], values, rtol=0.2)
    np.testing.assert_allclose(state["optimizer/w/m"], -(values**0.5), rtol=0.2)


def table_steps(optimizer, width):
    def table():
        return jv.get_variable("w", (300, width), initializer=0.0)

    return (lambda: optimizer.minimize(lambda: table()[IDS].sum())), (
        lambda: optimizer.minimize(lambda: table().sum())
    )


@pytest.mark.slow
@pytest.mark.parametrize("rows_first", [True, False])
def test_the_first_update_of_a_table_decides_how_its_slots_are_stored(rows_first, store):
    by_rows, whole = table_steps(jv.optim.Adagrad(RATE, slot_bits=8), 32)
    gradients = np.ones((2, 300, 32))
    gradients[0] = np.isin(np.arange(300), IDS)[:, None]
    order = [0, 1, 0] if rows_first else [1, 0, 1]
    for which in order:
        (by_rows, whole)[which]()
    assert bool(in_codes(store.state)) != rows_first
    path = jv.debug.update_paths(by_rows)["w"]
    assert path.path == "rows" if rows_first else "in 8 bits" in path.reason
    expected = by_numpy(adagrad, gradients[order])[0]
    assert error(store.state["w"], expected) < (1e-5 if rows_first else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("width", [256, 576])
def test_a_lazy_update_leaves_the_other_rows_of_coded_slots_as_they_are(width, store):
    by_rows, whole = table_steps(jv.optim.Adam(RATE, lazy=True, slot_bits=8), width)
    whole()
    before = store.state.to_dict()
    by_rows()
    for name in ("w", "optimizer/w/m", "optimizer/w/v"):
        changed = (store.state[name] != before[name]).any(1)
        assert np.flatnonzero(changed).tolist() == IDS.tolist()


@pytest.mark.slow
def test_a_lazy_update_is_refused_if_blocks_span_rows(store):
    by_rows, whole = table_steps(jv.optim.Adam(RATE, lazy=True, slot_bits=8), 32)
    whole()
    with pytest.raises(ValueError, match="blocks that span rows"):
        by_rows()


@pytest.mark.slow
def test_a_restored_run_goes_on_bit_for_bit(tmp_path):
    gradients, optimizer = noisy(8, 30, 200), jv.optim.Adam(RATE, slot_bits=8)
    jv.checkpoint.save(tmp_path, by_jaxvars(optimizer, gradients[:4]))
    state = jv.checkpoint.restore(tmp_path, stepping(optimizer).init(KEY, gradients[0]))
    assert same_bits(by_jaxvars(optimizer, gradients[4:], state), by_jaxvars(optimizer, gradients))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["init_from", "checkpoint"])
def test_a_run_moves_from_32_bits_to_8_and_back(way, tmp_path):
    gradients, state = noisy(30, 30, 200), None
    for bits, part in zip([None, 8, None], np.split(gradients, 3), strict=True):
        optimizer = jv.optim.Adam(RATE, slot_bits=bits)
        step = stepping(optimizer)
        if state is not None:
            with pytest.raises(ValueError, match=r"'optimizer/w/m' is declared as.*init_from"):
                step.apply(state, part[0])
            if way == "init_from":
                state = step.init_from(state, KEY, part[0])
            else:
                jv.checkpoint.save(tmp_path / str(bits), state)
                state = jv.checkpoint.restore(tmp_path / str(bits), step.init(KEY, part[0]))
        state = by_jaxvars(optimizer, part, state)
        assert bool(in_codes(state)) == bool(bits)
    assert error(state["w"], by_numpy(adam, gradients)[0]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("way", ["init_from", "jit", "checkpoint", "to_dict"])
def test_converting_a_moment_that_has_overflowed_spoils_no_other(way, tmp_path):
    gradients, coded = noisy(6, 20, 256), jv.optim.Adam(RATE, slot_bits=8)
    gradients[:, 1] = 0
    expected = by_numpy(adam, gradients)[0]
    gradients[2, :2, 0] = 1e25
    state = by_jaxvars(coded if way == "to_dict" else jv.optim.Adam(RATE), gradients[:3])
    step = stepping(coded)
    if way == "checkpoint":
        jv.checkpoint.save(tmp_path, state)
        state = jv.checkpoint.restore(tmp_path, step.init(KEY, gradients[0]))
    else:
        convert = jax.jit(step.init_from) if way == "jit" else step.init_from
        state = convert(state.to_dict() if way == "to_dict" else state, KEY, gradients[0])
    assert np.argwhere(~np.isfinite(state["optimizer/w/v"])).tolist() == [[0, 0], [1, 0]]
    assert np.isposinf(state["optimizer/w/v"][:2, 0]).all()
    weights = by_jaxvars(coded, gradients[3:], state)["w"]
    assert np.isfinite(weights).all()
    assert error(weights[2:], expected[2:]) < 0.05


@pytest.mark.slow
def test_parameter_servers_update_coded_slots(monkeypatch):
    monkeypatch.setattr("jaxvars.optim._coded._PIECE", 2048)
    gradients, optimizer = noisy(6, 20, 256), jv.optim.Adam(RATE, slot_bits=8, loss_scale=2.0)

    def loss(gradient):
        a, b = (jv.get_variable(name, gradient.shape, initializer=0.0) for name in "ab")
        return ((a - b) * gradient).sum()

    options = {"workers": 2, "servers": 2, "max_staleness": 0, "example": (gradients[0],)}
    data = lambda worker: lambda step: (gradients[step],)  # noqa: E731
    with launch(lambda g: optimizer.minimize(loss, g), data, **options) as cluster:
        cluster.run(6)
        state = cluster.state()
        assert {cluster.placement["a"], cluster.placement["b"]} == {(0,), (1,)}
    assert in_codes(state)
    assert error(state["a"], by_numpy(adam, gradients)[0]) < 0.05
    assert error(state["b"], by_numpy(adam, -gradients)[0]) < 0.05


@pytest.mark.slow
def test_the_command_resumes_with_other_slot_bits(tmp_path):
    run = (
        "model.hidden=[128]",
        "log_every=5",
        "checkpoint.every=10",
        "optimizer.schedule=constant",
    )
    assert train(tmp_path / "floats", *run, "steps=30") == 0
    for steps, bits in [(10, "null"), (20, 8), (30, "null")]:
        assert train(tmp_path / "mixed", *run, f"steps={steps}", f"optimizer.slot_bits={bits}") == 0
    floats, mixed = ([x["loss"] for x in read(tmp_path / y)[1]] for y in ("floats", "mixed"))
    assert mixed != floats
    assert mixed == pytest.approx(floats, rel=0.02)


def test_the_command_takes_slot_bits_only_for_adam(tmp_path, capsys):
    assert train(tmp_path, "optimizer.name=sgd", "optimizer.slot_bits=8")
    assert "optimizer.slot_bits needs optimizer.name=adam" in capsys.readouterr().err
