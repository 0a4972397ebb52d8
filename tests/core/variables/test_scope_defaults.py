"""A scope's defaults and its reuse, where they meet other features."""

import numpy as np
import pytest

import jaxvars as jv


def squares(w):
    return (w**2).sum()


@pytest.mark.slow
def test_a_scopes_regularizer_leaves_a_recipes_variables_alone():
    with jv.variable_scope("a", regularizer=squares):
        jv.get_variable("w", initializer=2.0)
        jv.recipes.KMeans(2).step(np.arange(8.0).reshape(4, 2))
    assert jv.regularization_loss() == 4


def test_a_scopes_constant_sets_neither_the_shape_nor_the_dtype():
    with jv.variable_scope("a", initializer=0) as scope:
        assert jv.get_variable("w", (2,)).trainable
        scope.reuse_variables()
        assert jv.get_variable("w").shape == (2,)


def test_the_current_scope_entered_again_still_refuses_to_create():
    with (
        jv.variable_scope("a", reuse=True),
        jv.variable_scope(jv.get_variable_scope()),
        pytest.raises(ValueError, match="Cannot reuse 'a/typo'"),
    ):
        jv.get_variable("typo", (2,))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jv.function])
def test_reusing_a_stores_variable_adds_no_penalty(wrap):
    def reuse():
        with jv.variable_scope("", reuse=True):
            jv.get_variable("w", regularizer=squares)
        return jv.regularization_loss()

    jv.get_variable("w", initializer=2.0)
    assert wrap(reuse)() == 0


def test_a_call_that_fails_takes_back_its_reuse():
    def fail():
        jv.get_variable_scope().reuse_variables()
        raise KeyError

    with pytest.raises(KeyError):
        jv.function(fail)()
    assert jv.get_variable("w", initializer=2.0) == 2
