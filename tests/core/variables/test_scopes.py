"""Names in transformations, templates, creators and `init_scope`."""

import asyncio
import contextvars
import threading

import jax
import jax.numpy as jnp
import pytest

import jaxvars as jv
from tests.helpers import KEY


def names(fn, *args):
    return sorted(jv.transform(fn).init(KEY, *args))


def scaled(factor):
    def creator(next_creator, initial_value, **kwargs):
        return next_creator(initial_value=lambda: factor * initial_value(), **kwargs)

    return creator


def test_a_transformation_adds_no_suffix():
    def fn():
        for name in "ab":
            with jv.name_scope("layer"), jv.variable_scope(None, default_name="part"):
                jv.variable(0.0, name=name), jv.get_variable(name, ())

    assert names(fn) == ["layer/part/a", "layer/part/b", "part/a", "part/b"]


def test_a_second_declaration_names_both_lines(runner):
    def fn():
        jv.get_variable("w", ())
        jv.variable(0.0, name="w")

    line = fn.__code__.co_firstlineno
    with pytest.raises(ValueError, match=rf"'w'.*scopes.py:{line + 1} .*scopes.py:{line + 2}\."):
        runner(fn)()


def test_reuse_shares_within_a_call_and_keeps_the_declaration(runner):
    def fn():
        with jv.variable_scope("layer"):
            jv.get_variable("n", (), jnp.int32, aggregation="sum").assign_add(1)
            jv.get_variable("f", (), trainable=False)
        with jv.variable_scope("layer", reuse=True):
            assert not jv.get_variable("f").trainable
            return jv.get_variable("n").assign_add(10).read_value()

    step = runner(fn)
    assert [int(step()), int(step())] == [11, 22]


def test_a_repeated_default_name_never_shares_by_accident():
    def fn():
        with jv.variable_scope("net", reuse="auto"):
            for _ in range(2):
                with jv.variable_scope(None, default_name="dense"):
                    jv.get_variable("w", ())

    with pytest.raises(ValueError, match="'net/dense/w' already exists"):
        names(fn)


def test_apply_refuses_an_unnamed_variable():
    t = jv.transform(lambda: jv.variable(0.0))
    with pytest.raises(ValueError, match="Give it a name"):
        t.apply(t.init(KEY))


@pytest.mark.parametrize(
    "change", [{"shape": (3,)}, {"dtype": jnp.float16}, {"aggregation": "sum"}], ids=str
)
def test_a_declaration_that_conflicts_with_the_state_raises(change):
    t = jv.transform(lambda **kwargs: jv.get_variable("w", **{"shape": (2,), **kwargs}))
    with pytest.raises(ValueError, match=f"'w' is declared with {next(iter(change))}"):
        t.apply(t.init(KEY), **change)


def counting():
    with jv.name_scope("inner"):
        calls = jv.variable(0, name="calls")
    return calls.assign_add(1) + jv.get_variable("w", (), initializer=10.0)


def test_every_call_of_a_template_shares_the_first_ones_variables(runner):
    shared = jv.template("shared", counting)

    def fn():
        with jv.variable_scope("first"):
            shared()
        with jv.variable_scope("second"):
            return shared()

    step = runner(fn)
    assert [float(step()), float(step())] == [12, 14]
    assert sorted(step.state) == ["first/shared/inner/calls", "first/shared/w"]


def test_a_template_shares_between_eager_and_compiled_calls():
    shared = jv.template("shared", counting)
    assert [float(f()) for f in (shared, jv.function(shared), shared)] == [11, 12, 13]


def test_a_trainable_on_a_later_call_says_where_the_template_was_defined():
    def body(name, trainable=True):
        jv.get_variable(name, (), trainable=trainable)

    layer = jv.template("layer", body)
    layer("a"), layer("statistic", trainable=False)
    line = body.__code__.co_firstlineno + 3
    with pytest.raises(ValueError, match=rf"'layer/b'.*defined at .*test_scopes.py:{line}"):
        layer("b")


def test_creators_run_innermost_first_on_every_declaration():
    seen = []

    def logger(label):
        def creator(next_creator, **kwargs):
            seen.append((label, kwargs["name"], kwargs["shape"], kwargs["dtype"]))
            return next_creator(**kwargs)

        return creator

    with (
        jv.variable_creator_scope(logger("outer")),
        jv.variable_creator_scope(logger("inner")),
        jv.variable_scope("s", reuse="auto"),
    ):
        jv.get_variable("w", 2), jv.get_variable("w")
    assert seen == [(label, "s/w", (2,), jnp.float32) for label in ("inner", "outer")] * 2


def test_a_creators_companions_see_only_outer_creators_and_are_shared(runner):
    def with_companion(next_creator, **kwargs):
        jv.variable(1, name="declarations").assign_add(1)
        return next_creator(**kwargs)

    def model():
        with jv.variable_scope("layer"):
            return jv.variable(1.0, name="a") + jv.variable(1.0, name="b")

    model = jv.with_creator(jv.with_creator(model, scaled(3)), with_companion)
    step = runner(jv.with_creator(model, scaled(10)))
    assert float(step()) == 60
    assert int(step.state["declarations"]) == 12


def test_a_creator_may_return_anything(store):
    other = jv.variable(1.0, name="other")
    for result in (other, "no variable"):
        with jv.variable_creator_scope(lambda next_creator, result=result, **_: result):
            assert jv.get_variable("w", (2,)) is result
    assert list(store.state) == ["other"]


def test_an_extra_keyword_is_for_creators():
    def creator(next_creator, factor, **kwargs):
        return scaled(factor)(next_creator, **kwargs)

    with jv.variable_creator_scope(creator):
        assert float(jv.variable(2.0, factor=3)) == 6
    with pytest.raises(TypeError, match="'trainible'"):
        jv.variable(2.0, trainible=True)


def test_init_and_apply_ignore_ambient_scopes_but_function_inherits_them():
    def fn():
        return 1 * jv.get_variable("w", (), initializer=1.0)

    t, compiled = jv.transform(fn), jv.function(fn)
    cached = jax.jit(t.apply)
    with jv.variable_creator_scope(lambda *_, **__: 7.0), jv.variable_scope("outer"):
        state = t.init(KEY)
        assert float(t.apply(state)[0]) == float(cached(state)[0]) == 1
        assert float(compiled()) == 7
    assert list(state) == ["w"]
    assert float(cached(state)[0]) == float(compiled()) == 1


def test_leaving_scopes_out_of_order_raises():
    first, second = jv.name_scope("first"), jv.variable_creator_scope(scaled(2))
    first.__enter__(), second.__enter__()
    with pytest.raises(RuntimeError, match=r"out of order: name_scope\('first'\)"):
        first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    v = jv.variable(1.0, name="v")
    assert (v.name, float(v)) == ("v", 1)


def test_scopes_are_local_to_a_thread(store):
    inside, done = threading.Event(), threading.Event()

    def hold_a_scope():
        with store, jv.name_scope("thread"):
            inside.set(), done.wait()
            jv.variable(0.0, name="v")

    with jv.name_scope("main"):
        thread = threading.Thread(target=contextvars.Context().run, args=(hold_a_scope,))
        thread.start(), inside.wait()
        jv.variable(0.0, name="v")
        done.set(), thread.join()
    assert sorted(store.state) == ["main/v", "thread/v"]


def test_scopes_are_local_to_a_task():
    async def declare(scope):
        with jv.name_scope(scope):
            await asyncio.sleep(0)
            return jv.variable(0.0, name="v").name

    async def both():
        return await asyncio.gather(declare("a"), declare("b"))

    assert asyncio.run(both()) == ["a/v", "b/v"]


@pytest.mark.parametrize(
    "start", [lambda v: lambda: 2 * v, lambda v: 2 * v.initialized_value(), lambda v: 2 * v]
)
def test_a_shadow_starts_from_the_initial_value_even_after_a_write(runner, start):
    def fn():
        v = jv.variable(1.0, name="v").assign_add(10.0)
        return jv.remat(lambda: jv.variable(start(v), name="shadow"))()

    assert float(runner(fn)()) == 2


def test_init_scope_sets_an_initial_value_once(runner):
    def fn(x):
        mean = jv.variable(0.0, name="mean")
        with jv.init_scope():
            mean.assign(x.mean())
        return mean.assign_add(1.0).read_value()

    step = runner(fn)
    assert [float(step(jnp.array(x))) for x in ([1.0, 3.0], [50.0, 50.0])] == [3, 4]


def test_init_scope_reads_initial_values_inside_nested_transformations(runner):
    def fn():
        v = jv.variable(1.0, name="v").assign_add(10.0)

        def inner():
            with jv.init_scope():
                return v.read_value()

        return jv.remat(inner)()

    assert float(runner(fn)()) == 1


def test_a_template_can_be_called_again_after_a_failure():
    layer = jv.template("layer", lambda x: x @ jv.get_variable("w", (2,), initializer=1.0))
    with pytest.raises(TypeError):
        layer(jnp.ones(3))
    assert layer(jnp.ones(2)) == 2
