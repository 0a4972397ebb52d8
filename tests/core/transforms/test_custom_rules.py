"""Custom derivatives whose rules close over values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.differential.losses import reversed_by, scaled_jvp, scaled_vjp
from tests.helpers import KEY

W, X = np.array([0.5, -1.0], np.float32), np.array([2.0, 3.0], np.float32)


def weight():
    return jv.get_variable("w", initializer=W).read_value()


def assert_like_jax(f):
    found = jv.grad(lambda x: f(weight(), jnp.asarray(x)))(X)["w"]
    np.testing.assert_allclose(found, jax.jit(jax.grad(f))(W, X), rtol=1e-6)


@pytest.mark.parametrize("traced", [True, False])
def test_each_turn_of_a_python_loop_keeps_the_value_that_its_rule_saw(traced, request):
    if not traced and request.config.getoption("--upgrade-flags"):
        pytest.skip("JAX keeps no trace of a high-level primitive's rule")

    def f(w, x):
        for scale in list(x) if traced else [2.0, 3.0]:
            forward = jax.custom_jvp(lambda y: y)
            forward.defjvp(lambda ys, ts: (ys[0], ts[0] * scale))  # noqa: B023
            backward = jax.custom_vjp(lambda y, _: y)
            backward.defvjp(lambda y, _: (y, scale + 1), lambda kept, g: (g * kept, None))  # noqa: B023
            w = backward(forward(w), x)
        return w.sum()

    assert_like_jax(f)


@pytest.mark.parametrize("trainable", [True, False])
def test_a_rule_may_close_over_the_value_of_a_variable(trainable):
    def loss():
        strength = jv.get_variable("strength", initializer=X, trainable=trainable).read_value()
        return reversed_by(strength)(weight()).sum()

    gradients = jv.grad(loss)()
    assert gradients["w"].tolist() == [-2, -3]
    assert not np.any(gradients.get("strength", 0))


@pytest.mark.parametrize("wrap", [jv.remat, jv.vmap, lambda fn: lambda x: jv.cond(True, fn, fn, x)])
def test_a_rule_may_close_over_a_value_from_around_a_transformation(wrap):
    def loss(x):
        strength = jnp.sum(x)
        return wrap(lambda y: reversed_by(strength)(y))(weight()).sum()

    assert jv.grad(loss)(X)["w"].tolist() == [-5, -5]


def test_plain_grad_of_apply_goes_through_a_staged_rule():
    t = jv.transform(jv.remat(lambda x: reversed_by(2 * x)(weight()).sum()))
    state = t.init(KEY, X)
    gradient = jax.jit(jax.grad(lambda w, x: t.apply(state.replace({"w": w}), x)[0]))(W, X)
    assert gradient.tolist() == [-4, -6]


def test_a_second_derivative_goes_through_a_rule_that_calls_its_function():
    def f(w, x):
        scale = jnp.sin(x)
        fn = jax.custom_jvp(lambda y: jnp.exp(y * scale))
        fn.defjvp(lambda ys, ts: (fn(*ys), 2 * fn(*ys) * scale * ts[0]))
        return fn(w).sum()

    call = jv.record(lambda: f(weight(), X))
    found = jax.hessian(call)(call.weights())["w"]["w"]
    np.testing.assert_allclose(found, jax.hessian(f)(W, X), rtol=1e-6)


def test_integer_operands_and_results_pass_through():
    def f(w, x):
        scale = x.sum()
        forward = jax.custom_jvp(lambda y, n: (y * n, n + 1))
        zero = np.zeros((), jax.dtypes.float0)
        forward.defjvp(lambda ys, ts: (forward(*ys), (ts[0] * scale, zero)))
        backward = jax.custom_vjp(lambda y, n: (y * n, n + 1))
        backward.defvjp(lambda y, n: (backward(y, n), n), lambda n, g: (g[0] * n * scale, None))
        y, n = backward(*forward(w, x.argmax()))
        return (y * n).sum()

    assert_like_jax(f)


def test_a_rule_that_fails_does_so_only_if_it_is_needed():
    fn = jax.custom_vjp(jnp.floor)
    fn.defvjp(lambda y: 1 / 0, lambda _, g: (g,))
    assert jv.grad(lambda: (weight() * fn(jnp.asarray(X))).sum())()["w"].tolist() == [2, 3]
    with jv.Store(), pytest.raises(ZeroDivisionError):
        jv.grad(lambda: fn(weight()).sum())()


@pytest.mark.parametrize("make", [scaled_jvp, scaled_vjp])
def test_a_function_that_closes_over_a_differentiated_value_is_refused(make):
    with pytest.raises(ValueError, match="closes over a value that is being differentiated"):
        jv.grad(lambda: make(w := weight())(w).sum())()


def test_a_backward_rule_whose_name_is_given_another_value_is_refused():
    def loss():
        fn, strength = jax.custom_vjp(lambda y: y), jnp.sin(X)
        fn.defvjp(lambda y: (y, None), lambda _, g: (g * strength,))
        y = fn(weight())
        strength = jnp.cos(X)
        return y.sum()

    with pytest.raises(ValueError, match="was given another value after the call"):
        jv.grad(loss)()
