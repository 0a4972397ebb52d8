"""A tiny language model and its data, for configs to name."""

import numpy as np
from flax import linen

import jaxvars as jv

WORDS, WIDTH, TIME = 7, 4, 5


def weights():
    shapes = {"table": (WORDS, WIDTH), "head": (WIDTH, WORDS), "bias": (WORDS,)}
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def saved(folder):
    from safetensors.numpy import save_file

    path = f"{folder}/model.safetensors"
    save_file({f"lm.{name}": x for name, x in weights().items()}, path)
    return path


def rename(name):
    return name.removeprefix("lm.")


def model(outputs):
    def logits(ids):
        hidden = jv.get_variable("table", (outputs, WIDTH))[ids]
        head, bias = jv.get_variable("head", (WIDTH, outputs)), jv.get_variable("bias", (outputs,))
        return hidden @ head + bias

    return logits


def normalised(outputs):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, ids, train):
            hidden = linen.Embed(outputs, WIDTH)(ids)
            return linen.Dense(outputs)(linen.BatchNorm(not train)(hidden))

    return Model()


def rows(split):
    """Inputs, labels and a mask, which keeps a different number of positions in each row."""
    count, rng = {"train": 13, "holdout": 7}[split], np.random.default_rng(len(split))
    x, y = rng.integers(WORDS, size=(2, count, TIME))
    return x, y, np.arange(TIME) < rng.integers(1, TIME + 1, (count, 1))


def arrays():
    return rows("train"), rows("holdout")


def generator(split, batch_size, holds_out=True):
    if split == "holdout" and not holds_out:
        return None
    whole = rows(split)
    starts = range(0, len(whole[0]), batch_size)
    return (tuple(x[start : start + batch_size] for x in whole) for start in starts)


class Resumable:
    """Batches with a position, in the manner of torchdata's `StatefulDataLoader`."""

    def __init__(self, batches):
        self.batches, self.taken, self.start = list(batches), 0, 0

    def __iter__(self):
        self.taken, self.start = self.start, 0
        return self._rest()

    def _rest(self):
        for batch in self.batches[self.taken :]:
            self.taken += 1
            yield batch

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, position):
        self.start = position["taken"]


def stream(split, batch_size):
    return Resumable(generator(split, batch_size))


def own_step(model, optimizer, x, y, mask):
    """It never calls the model."""
    loss = optimizer.minimize(lambda: jv.global_mean((jv.variable(0.0, name="c") - y) ** 2, mask))
    return {"loss": loss, "kept": jv.global_mean(mask * 1.0)}


def lookalike_step(model, optimizer, x, y, mask):
    """Its variables have the names and the shapes of the built-in model's."""

    def loss():
        kernel = jv.get_variable("model/Dense_0/kernel", (64, 10))
        return jv.global_mean((x @ kernel + jv.get_variable("model/Dense_0/bias", (10,))).sum(1))

    return optimizer.minimize(loss)


def numbers(split, batch_size):
    x, noise = np.random.default_rng(0).normal(size=(2, 3, batch_size)).astype(np.float32)
    return list(zip(x[..., None] + 5000, x + noise / 2 + 5000, strict=True))


def first_column(outputs):
    return lambda x: x[:, 0] * jv.variable(1.0, name="scale")


def classes(split, batch_size):
    return [(x, y[:, 0]) for x, y, _ in generator(split, batch_size)]


def empty(split, batch_size):
    if split == "train":
        yield from generator(split, batch_size)


def nothing(folder):
    return None
