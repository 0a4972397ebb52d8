"""Records `tensorflow-checkpoints/optimizers/`. It needs TensorFlow, Keras 3 and `tf_keras`.

Each case trains `x @ dense/kernel + dense/bias` for three steps, saves, and notes five more losses.
"""

import json
import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

v1, legacy, middle, newest = (
    tf.compat.v1.train,
    tf_keras.optimizers.legacy,
    tf_keras.optimizers,
    keras.optimizers,
)
NUMBERS = np.random.default_rng(0)
X, Y, KERNEL = (NUMBERS.normal(size=x).astype(np.float32) for x in [(8, 3), (8, 2), (3, 2)])

SAVERS = {
    "v1_sgd": lambda step: v1.GradientDescentOptimizer(v1.exponential_decay(0.1, step, 1, 0.8)),
    "v1_momentum": lambda step: v1.MomentumOptimizer(0.1, 0.9),
    "v1_adagrad": lambda step: v1.AdagradOptimizer(0.1),
    "v1_rmsprop": lambda step: v1.RMSPropOptimizer(0.1, momentum=0.5),
    "v1_centered": lambda step: v1.RMSPropOptimizer(0.1, momentum=0.5, centered=True),
    "v1_betas": lambda step: v1.AdamOptimizer(0.1, 0.5, 0.99),
    "v1_adam_uncounted": lambda step: v1.AdamOptimizer(0.1),
    "v1_betas_uncounted": lambda step: v1.AdamOptimizer(0.1, 0.5, 0.99),
}
OBJECTS = {"v1_object_adam": lambda: v1.AdamOptimizer(0.1)}
for kind, rules in {"legacy": legacy, "keras2": middle, "keras3": newest}.items():
    OBJECTS |= {
        f"{kind}_momentum": lambda rules=rules: rules.SGD(0.1, 0.9),
        f"{kind}_adagrad": lambda rules=rules: rules.Adagrad(0.1),
        f"{kind}_rmsprop": lambda rules=rules: rules.RMSprop(0.1),
        f"{kind}_centered": lambda rules=rules: rules.RMSprop(0.1, momentum=0.5, centered=True),
        f"{kind}_amsgrad": lambda rules=rules: rules.Adam(0.1, amsgrad=True),
        f"{kind}_nadam": lambda rules=rules: rules.Nadam(0.1),
    }
OBJECTS["keras3_adamw"] = lambda: newest.AdamW(0.1, 0.05)
OBJECTS["keras3_scheduled"] = lambda: newest.SGD(newest.schedules.CosineDecay(0.1, 20), 0.9)


def loss_of(kernel, bias):
    return tf.reduce_mean((tf.matmul(X, kernel) + bias - Y) ** 2)


def with_saver(name, make):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        kernel = tf.compat.v1.get_variable("dense/kernel", initializer=KERNEL)
        loss = loss_of(kernel, tf.compat.v1.get_variable("dense/bias", initializer=tf.zeros(2)))
        step = None if name.endswith("uncounted") else v1.get_or_create_global_step()
        update = make(step).minimize(loss, step)
        session.run(tf.compat.v1.global_variables_initializer())
        for number in range(8):
            if number == 3:
                v1.Saver().save(session, f"./{name}", write_meta_graph=False, write_state=False)
            yield float(session.run(loss))
            session.run(update)


def with_object(name, make):
    layer = (keras if name.startswith("keras3") else tf_keras).layers.Dense(2, name="dense")
    layer(X)
    layer.set_weights([KERNEL, np.zeros(2)])
    optimizer, weights = make(), layer.trainable_variables
    for number in range(8):
        if number == 3:
            tf.train.Checkpoint(layer=layer, optimizer=optimizer).write(f"./{name}")
        with tf.GradientTape() as tape:
            loss = loss_of(*weights)
        optimizer.apply_gradients(list(zip(tape.gradient(loss, weights), weights, strict=True)))
        yield float(loss)


if __name__ == "__main__":
    folder = Path(__file__).parent / "tensorflow-checkpoints" / "optimizers"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    losses = {name: list(with_saver(name, make))[3:] for name, make in SAVERS.items()}
    losses |= {name: list(with_object(name, make))[3:] for name, make in OBJECTS.items()}
    versions = {module.__name__: module.__version__ for module in (tf, keras, tf_keras)}
    content = {"versions": versions, "x": X.tolist(), "y": Y.tolist(), "losses": losses}
    Path("continue.json").write_text(json.dumps(content) + "\n")
