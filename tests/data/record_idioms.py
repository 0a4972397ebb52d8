"""Records `tensorflow_idioms.json`. It needs TensorFlow, Keras 3, PyTorch, scikit-learn and SciPy.

Run it from the repository's root, as `python -m tests.data.record_idioms`.
"""

import json
import types
from pathlib import Path

import keras
import numpy as np
import scipy
import sklearn.cluster
import tensorflow as tf
import torch

from tests.conformance.scope_programs import PROGRAMS, observations

v1 = tf.compat.v1
NUMBERS = np.random.default_rng(0)


def normal(*shape):
    return NUMBERS.normal(size=shape).astype(np.float32)


X, Y, KERNEL, TABLE = normal(8, 3), normal(8, 2), normal(3, 2), normal(6, 2)
#: Rows are repeated, left out and looked up again. Row 5 is never read.
IDS = [[0, 1, 1], [2, 3, 0], [4, 4, 4], [1, 2, 3], [0, 0, 2]]


def evaluate(tensor):
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        return session.run(tensor).tolist()


API = types.SimpleNamespace(
    variable_scope=v1.variable_scope,
    get_variable_scope=v1.get_variable_scope,
    name_scope=v1.name_scope,
    get_variable=v1.get_variable,
    variable=tf.Variable,
    template=v1.make_template,
    collection=v1.get_collection,
    constant=v1.constant_initializer,
    value=evaluate,
    penalty=lambda scope=None: evaluate(v1.losses.get_regularization_loss(scope)),
    AUTO_REUSE=v1.AUTO_REUSE,
    GLOBAL=v1.GraphKeys.GLOBAL_VARIABLES,
    LOCAL=v1.GraphKeys.LOCAL_VARIABLES,
)


def in_a_graph(fn, *args):
    with tf.Graph().as_default():
        return fn(*args)


def two_replicas():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def per_replica(strategy, parts):
    return strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(parts[replica.replica_id_in_sync_group])
    )


def regularized_training():
    with v1.variable_scope("dense", regularizer=lambda w: 0.1 * tf.reduce_sum(w**2)):
        kernel = v1.get_variable("kernel", initializer=KERNEL)
        bias = v1.get_variable("bias", initializer=tf.ones(2), regularizer=lambda b: tf.norm(b, 1))
    penalty = v1.losses.get_regularization_loss()
    loss = tf.reduce_mean((tf.matmul(X, kernel) + bias - Y) ** 2) + penalty
    update, losses = v1.train.GradientDescentOptimizer(0.1).minimize(loss), []
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        gradients = session.run(tf.gradients(penalty, [kernel, bias]))
        for _ in range(3):
            losses.append(session.run(loss))
            session.run(update)
        return {"gradients": gradients, "losses": losses, "kernel": session.run(kernel)}


def template_error():
    try:
        v1.make_template("broken", lambda: {}["key"])()
    except Exception as error:
        return {"type": type(error).__name__}


def as_numpy():
    variable = tf.Variable([[1, 2]], dtype="int16")
    array = variable.numpy()
    variable.assign_add([[1, 1]])
    return {"dtype": array.dtype.name, "before": array, "after": variable.numpy()}


def gathered():
    strategy, parts = two_replicas(), np.arange(12).reshape(2, 2, 3)
    value = per_replica(strategy, parts)
    return {"parts": parts, "by_axis": [strategy.gather(value, axis).numpy() for axis in (0, 1)]}


def slots(make):
    optimizer, variables = make(), [tf.Variable(KERNEL), tf.Variable([1.0])]
    before = optimizer.get_slot_names()
    optimizer.apply_gradients([(tf.ones_like(v), v) for v in variables])
    shapes = sorted(v.shape.as_list() for v in optimizer.variables() if v.shape.rank)
    return {"before": before, "names": optimizer.get_slot_names(), "shapes": shapes}


def none_gradients():
    a, b, optimizer = tf.Variable([1.0]), tf.Variable([2.0]), keras.optimizers.Adam(0.1)
    values, one = [], tf.ones(1)
    for gradients in [(one, one), (one, None), (None, -one), (one, one)]:
        optimizer.apply_gradients(list(zip(gradients, [a, b], strict=True)))
        values.append([a.numpy(), b.numpy()])
    try:
        optimizer.apply_gradients([(None, a), (None, b)])
    except Exception as error:
        return {"values": values, "all_none": type(error).__name__}


def moving_averages(is_counted):
    step, values = tf.Variable(0), []
    variables = [tf.Variable(1.0), tf.Variable(-2.0, trainable=False)]
    average = tf.train.ExponentialMovingAverage(0.6, step if is_counted else None)
    average.apply(variables)  # Makes the averages, which equal the initial values.
    for _ in range(5):
        step.assign_add(4)
        for variable in variables:
            variable.assign(variable * 2)
        average.apply(variables)
        values.append([average.average(v).numpy() for v in variables])
    return values


def cosine(**arguments):
    schedule = keras.optimizers.schedules.CosineDecay(0.01, 10, **arguments)
    return {"arguments": arguments, "values": [float(schedule(step)) for step in range(18)]}


def scores():
    centres, weights, roots = normal(2, 3), [0.3, 0.7], normal(2, 3, 3)
    covariances = roots @ roots.transpose(0, 2, 1) + np.eye(3)
    kmeans = sklearn.cluster.KMeans(2, init=centres, n_init=1, tol=0).fit(X)

    def joint(matrices):
        normals = map(scipy.stats.multivariate_normal, centres, matrices)
        return np.log(weights) + np.stack([n.logpdf(X) for n in normals], 1)

    return {
        "centres": centres,
        "weights": weights,
        "covariances": covariances,
        "fitted": kmeans.transform(X) ** 2,
        "cosine": scipy.spatial.distance.cdist(X, centres, "cosine"),
        "full": joint(covariances),
        "diagonal": joint(covariances * np.eye(3)),
    }


def average_loss(rows, is_2d, is_weighted, global_batch_size):
    """One step on two replicas. Those of a short batch get unequal numbers of rows."""
    strategy, weights = two_replicas(), np.linspace(0, 3, rows, dtype=np.float32)
    with strategy.scope():
        kernel = tf.Variable(KERNEL)

    def step(x, y, weights):
        with tf.GradientTape() as tape:
            losses = (tf.matmul(x, kernel) - y) ** 2
            loss = tf.nn.compute_average_loss(
                losses if is_2d else losses[:, 0],
                (weights[:, None] if is_2d else weights) if is_weighted else None,
                global_batch_size,
            )
        return loss, tape.gradient(loss, kernel)

    batch = [per_replica(strategy, np.array_split(a[:rows], 2)) for a in (X, Y, weights)]
    loss, gradient = (strategy.reduce("SUM", x, None).numpy() for x in strategy.run(step, batch))
    case = {"rows": rows, "is_2d": is_2d, "weights": weights if is_weighted else None}
    return case | {"global_batch_size": global_batch_size, "loss": loss, "gradient": gradient}


def looked_up(optimizer):
    table, values = tf.Variable(TABLE), []
    for ids in IDS:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((tf.gather(table, ids) - 1) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        values.append(table.numpy())
    return values


def sparse_adam():
    table, values = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), False, sparse=True), []
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.1, eps=1e-3)
    for ids in IDS:
        optimizer.zero_grad()
        ((table(torch.tensor(ids)) - 1) ** 2).sum().backward()
        optimizer.step()
        values.append(table.weight.tolist())
    return values


def record():
    rules = {
        "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
        "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
        "nesterov": lambda: v1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
        "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
        "rmsprop": lambda: v1.train.RMSPropOptimizer(0.1),
        "centered": lambda: v1.train.RMSPropOptimizer(0.1, momentum=0.5, centered=True),
        "adam": lambda: v1.train.AdamOptimizer(0.1),
    }
    lazy = {x: looked_up(rules[x]()) for x in ("momentum", "nesterov", "rmsprop", "centered")}
    return {
        "versions": {x.__name__: x.__version__ for x in (tf, keras, torch, sklearn, scipy)},
        "inputs": {"x": X, "y": Y, "kernel": KERNEL, "table": TABLE, "ids": IDS},
        "scopes": {name: in_a_graph(observations, fn, API) for name, fn in PROGRAMS.items()},
        "regularized": in_a_graph(regularized_training),
        "template_error": in_a_graph(template_error),
        "numpy": as_numpy(),
        "gather": gathered(),
        "slots": {name: in_a_graph(slots, make) for name, make in rules.items()},
        "none_gradients": none_gradients(),
        "averages": {"plain": moving_averages(False), "counted": moving_averages(True)},
        "cosine": [
            cosine(alpha=0.1),
            cosine(warmup_target=0.5, warmup_steps=4),
            cosine(alpha=0.1, warmup_target=0.5, warmup_steps=1),
            cosine(alpha=0.1, warmup_target=0.5),
        ],
        "scores": scores(),
        "average_loss": {
            "plain": average_loss(8, False, False, 8),
            "weighted": average_loss(8, False, True, 8),
            "2d": average_loss(8, True, False, 8),
            "short": average_loss(5, False, False, 8),
            "all_three": average_loss(5, True, True, 8),
            "default_size": average_loss(6, True, True, None),
        },
        "lazy": lazy | {"adam": sparse_adam()},
    }


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, default=lambda array: array.tolist())}"
        for key, value in record().items()
    ]
    path = Path(__file__).with_name("tensorflow_idioms.json")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
