"""The training of the `fashion_mnist_mlp` preset as a plain JAX loop, for `whole_run.py`.

python benchmarks/plain_fashion.py FOLDER DEVICES
"""

import gzip
import itertools
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

STEPS, BATCH, WIDTHS = 4690, 128, (784, 256, 128, 100, 10)


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def content(name: str, offset: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=offset)

    return content("images-idx3", 16).reshape(-1, 784), content("labels-idx1", 8).astype(np.int32)


def forward(layers: Any, pixels: jax.Array) -> jax.Array:
    x = pixels / 255
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def main(folder: Path, devices: int) -> None:
    jax.config.update("jax_num_cpu_devices", devices)
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    whole, split = PartitionSpec(), PartitionSpec("rows")
    tx = optax.adamw(optax.cosine_decay_schedule(2e-3, STEPS), eps=1e-7, weight_decay=0.05)

    def step(layers: Any, slots: Any, x: jax.Array, y: jax.Array) -> Any:
        def loss(layers: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(forward(layers, x), y).mean()

        value, gradients = jax.lax.pmean(jax.value_and_grad(loss)(layers), "rows")
        updates, slots = tx.update(gradients, slots, layers)
        return optax.apply_updates(layers, updates), slots, value

    specs = {"in_specs": (whole, whole, split, split), "out_specs": whole}
    step = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs), donate_argnums=(0, 1))
    draw, keys = jax.nn.initializers.lecun_normal(), jax.random.split(jax.random.key(0), 4)
    shapes = itertools.pairwise(WIDTHS)
    layers = [(draw(key, s), jnp.zeros(s[1])) for key, s in zip(keys, shapes, strict=True)]
    layers, slots = jax.device_put((layers, tx.init(layers)), NamedSharding(mesh, whole))
    x, y = read(folder, "train")
    order = np.concat([np.random.default_rng(epoch).permutation(len(y)) for epoch in range(11)])
    for rows in order[: STEPS * BATCH].reshape(STEPS, BATCH):
        layers, slots, loss = step(layers, slots, x[rows], y[rows])
        if devices > 1:  # XLA can deadlock when many steps queue up on CPU devices.
            loss.block_until_ready()
    x, y = read(folder, "t10k")
    print(f"accuracy {np.mean(np.asarray(jax.jit(forward)(layers, x)).argmax(1) == y):.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
