"""Programs that run unchanged on TensorFlow's v1 scopes and on ours.

Each takes the library as `api`, and yields what it observes. `tests/data/record_idioms.py` records
TensorFlow's observations.
"""

import numpy as np

PROGRAMS = {}


def program(fn):
    PROGRAMS[fn.__name__] = fn
    return fn


def observations(fn, api):
    """All that a program yields. A variable stands for its name, and a refusal ends the list."""
    seen = []
    try:
        for x in fn(api):
            seen.append(x.name.removesuffix(":0") if hasattr(x, "assign") else x)
    except ValueError:
        seen.append("refused")
    return seen


def squares(w):
    return 0.5 * sum(w[i] ** 2 for i in range(w.shape[0]))


def first(w):
    return 10 * w[0]


@program
def entered_again_in_its_parent(api):
    with api.variable_scope("a"):
        with api.variable_scope("b") as b:
            yield api.get_variable("v", ())
        with api.variable_scope(b) as again:
            yield again.name
            yield api.get_variable("w", ())
        yield api.get_variable("w", ())


@program
def entered_again_elsewhere_and_in_itself(api):
    with api.variable_scope("a"), api.variable_scope("b") as b, api.variable_scope(b):
        yield api.get_variable("u", ())
    with api.variable_scope("other"):
        with api.variable_scope(b), api.variable_scope("c"):
            yield api.get_variable("w", ())
        yield api.get_variable_scope().name
        with api.variable_scope(b.name):
            yield api.get_variable("w", ())


@program
def entered_again_with_reuse(api):
    with api.variable_scope("a") as a:
        yield api.get_variable("w", initializer=np.float32([1, 2]))
    with api.variable_scope("other"), api.variable_scope(a, reuse=True):
        yield api.value(api.get_variable("w"))
        yield api.get_variable("new", ())


@program
def entered_again_without_reuse(api):
    with api.variable_scope("a") as a:
        yield api.get_variable("w", ())
    with api.variable_scope(a, reuse=api.AUTO_REUSE):
        yield api.get_variable("w", ())
        yield api.get_variable("new", ())
    with api.variable_scope(a):
        yield api.get_variable("w", ())


@program
def the_top_scope_entered_again(api):
    top = api.get_variable_scope()
    yield top.name
    with api.variable_scope("a"), api.variable_scope("b"):
        yield api.get_variable_scope().name
        with api.variable_scope(top):
            yield api.get_variable("w", ())
    with api.variable_scope(api.get_variable_scope(), reuse=True):
        yield api.get_variable("w", ())
    yield api.get_variable("new", ())


@program
def default_names_in_a_scope_entered_again(api):
    with api.variable_scope("a") as a:
        for _ in range(2):
            with api.variable_scope(None, "layer"):
                yield api.get_variable("w", ())
    with api.variable_scope(a, reuse=True):
        for _ in range(2):
            with api.variable_scope(None, "layer"):
                yield api.get_variable("w", ())


@program
def default_names_in_the_current_scope_entered_again(api):
    with api.variable_scope("a"):
        with api.variable_scope(None, "layer") as layer:
            yield layer.name
        for _ in range(2):
            with (
                api.variable_scope(api.get_variable_scope()),
                api.variable_scope(None, "layer") as layer,
            ):
                yield layer.name
        with api.variable_scope(None, "layer") as layer:
            yield layer.name


@program
def a_scope_entered_again_takes_no_default_name_elsewhere(api):
    with api.variable_scope("layer") as layer:
        pass
    with api.variable_scope("other"):
        with api.variable_scope(layer):
            yield api.get_variable("w", ())
        with api.variable_scope(None, "layer"):
            yield api.get_variable("w", ())


@program
def default_names_in_an_outer_scope_entered_again(api):
    with api.variable_scope("a") as a, api.variable_scope(None, "layer") as layer:
        yield layer.name
        with api.variable_scope(a), api.variable_scope(None, "layer") as layer:
            yield layer.name


@program
def towers_reuse_the_current_scope(api):
    with api.variable_scope(api.get_variable_scope()):
        for tower in range(2):
            with api.name_scope(f"tower_{tower}"), api.variable_scope("net"):
                yield api.get_variable("w", ())
            api.get_variable_scope().reuse_variables()
    yield bool(api.get_variable_scope().reuse)
    yield api.get_variable("new", ())


@program
def towers_number_their_layers_alike(api):
    for tower in range(2):
        with api.variable_scope(api.get_variable_scope(), reuse=tower > 0):
            for _ in range(2):
                with api.variable_scope(None, "layer"):
                    yield api.get_variable("w", ())


@program
def towers_share_a_layer_with_a_default_name(api):
    for tower in range(2):
        current = api.get_variable_scope()
        with api.variable_scope(current, reuse=tower > 0), api.variable_scope(None, "layer"):
            yield api.get_variable("w", ())


@program
def reuse_variables_lasts_to_the_end_of_the_scope(api):
    with api.variable_scope("rnn") as rnn:
        for _ in range(2):
            yield bool(rnn.reuse)
            with api.variable_scope("cell"):
                yield api.get_variable("w", ())
            rnn.reuse_variables()
    with api.variable_scope("rnn"):
        yield api.get_variable("new", ())
    with api.variable_scope(rnn):
        yield api.get_variable("new")
        yield api.get_variable("newer", ())


@program
def reuse_variables_on_a_scope_entered_again_leaves_the_first(api):
    with api.variable_scope("a") as a:
        yield api.get_variable("w", ())
    with api.variable_scope(a) as again:
        again.reuse_variables()
        yield api.get_variable("w")
    with api.variable_scope(a):
        yield api.get_variable("new", ())


@program
def reuse_variables_at_the_top(api):
    yield api.get_variable("w", ())
    api.get_variable_scope().reuse_variables()
    yield api.get_variable("w", ())
    with api.variable_scope("a", reuse=False):
        yield api.get_variable("new", ())


@program
def a_scope_made_with_reuse(api):
    with api.variable_scope("a"):
        yield api.get_variable("w", ())
    with api.variable_scope("a", reuse=True) as a:
        pass
    with api.variable_scope(a):
        yield api.get_variable("w", ())
        yield api.get_variable("new", ())


@program
def entered_again_in_a_reusing_scope(api):
    with api.variable_scope("a") as a:
        yield api.get_variable("w", ())
    with api.variable_scope("other", reuse=True), api.variable_scope(a):
        yield api.get_variable("new", ())
        yield api.get_variable("w", ())


@program
def default_initializers(api):
    with api.variable_scope("a", initializer=api.constant(1.0)) as a:
        yield api.value(api.get_variable("w", (2,)))
        yield api.value(api.get_variable("own", (2,), initializer=api.constant(2.0)))
        with api.variable_scope("b"):
            yield api.value(api.get_variable("w", (2,)))
    with api.variable_scope("c", initializer=api.constant(3.0)):
        with api.variable_scope(a):
            yield api.value(api.get_variable("kept", (2,)))
        with api.variable_scope(a, initializer=api.constant(4.0)):
            yield api.value(api.get_variable("replaced", (2,)))
        yield api.value(api.get_variable("w", (2,)))


@program
def default_dtypes(api):
    with api.variable_scope("a", dtype="float16") as a, api.variable_scope("b"):
        yield api.get_variable("w", (2,)).dtype.name
        yield api.get_variable("own", (2,), "int32", trainable=False).dtype.name
        yield api.variable(1.0, name="plain").dtype.name
    with api.variable_scope("a"):
        yield api.get_variable("by_name", (2,)).dtype.name
    with api.variable_scope(a):
        yield api.get_variable("by_scope", (2,)).dtype.name


@program
def default_regularizers(api):
    yield api.penalty()
    with api.variable_scope("a", initializer=api.constant(2.0), regularizer=squares) as a:
        api.get_variable("w", (3,))
        api.variable([5.0], name="plain")
        yield api.penalty()
        api.get_variable("own", (3,), regularizer=first)
        yield api.penalty()
        api.get_variable("exempt", (3,), regularizer=lambda w: None)
        yield api.penalty()
        with api.variable_scope("b"):
            api.get_variable("none_is_the_default", (4,), regularizer=None)
            api.get_variable("frozen", (1,), trainable=False)
    with api.variable_scope("c"):
        api.get_variable("w", initializer=np.float32([7]), regularizer=first)
        with api.variable_scope(a):
            api.get_variable("later", (8,))
    yield [api.penalty(scope) for scope in (None, "a/b", "c", "nowhere")]


@program
def a_penalty_counts_once(api):
    for _ in range(2):
        with api.variable_scope("a", reuse=api.AUTO_REUSE, regularizer=squares):
            api.get_variable("w", initializer=np.float32([1, 2]))
    yield api.penalty()
    shared = api.template(
        "shared", lambda: api.get_variable("w", initializer=np.float32([3]), regularizer=first)
    )
    yield from (shared(), shared())
    yield api.penalty()


@program
def reuse_neither_adds_nor_replaces_a_penalty(api):
    with api.variable_scope("a", initializer=api.constant(2.0)) as a:
        api.get_variable("without", (3,))
        api.get_variable("with", (3,), regularizer=squares)
    with api.variable_scope(a, reuse=True, regularizer=first):
        yield from (api.get_variable("without"), api.get_variable("with"))
    yield api.penalty()


@program
def a_template_takes_the_defaults_of_its_first_call(api):
    shared = api.template("shared", lambda: api.get_variable("w", (2,)))
    with api.variable_scope("a", initializer=api.constant(2.0), regularizer=squares):
        yield api.value(shared())
    with api.variable_scope("b", dtype="float16", regularizer=first):
        yield shared().dtype.name
    yield api.penalty()


@program
def collections_by_key_and_scope(api):
    for scope in ("net", "head"):
        with api.variable_scope(scope):
            api.get_variable("w", ())
            api.get_variable("frozen", (), trainable=False)
            api.get_variable("seen", (), trainable=False, collections=[api.LOCAL])
            with api.variable_scope("inner"):
                api.get_variable("w", (), collections=[api.GLOBAL, "mine"])
    for key in ("variables", "trainable_variables", "local_variables", "mine"):
        for scope in (None, "", "net", "net/", "head/inner", "head/w", "inner"):
            yield [
                key,
                scope,
                sorted(v.name.removesuffix(":0") for v in api.collection(key, scope)),
            ]


@program
def a_scope_that_starts_anothers_name(api):
    for name in ("net/w", "network/w"):
        api.get_variable(name, initializer=np.float32([1]), regularizer=first)
    yield len(api.collection("variables", "net"))
    yield api.penalty("net")


@program
def two_templates_of_one_name(api):
    for _ in range(2):
        yield api.template("dense", lambda: api.get_variable("w", ()))()
