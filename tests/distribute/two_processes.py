"""What each of two processes runs for `test_processes.py`. It prints its findings as JSON."""

import json
import sys

import jax
import numpy as np

import jaxvars as jv
from tests.checkpoint.programs import CHANGED_TABLE, ROWS, frozen_tables, training


def listed(state):
    return {name: value.tolist() for name, value in state.to_dict().items()}


def main(process, folder):
    strategy, key, found = jv.MirroredStrategy(), jax.random.key(process), {}
    for placement, creators in {"mirrored": [], "sharded": [jv.creators.shard()]}.items():
        t = jv.transform(training(strategy, *creators))
        state, apply = t.init(key, ROWS), jax.jit(t.apply, donate_argnums=0)
        with jv.checkpoint.Manager(f"{folder}/{placement}", 1, background=True) as manager:
            for _ in range(3):
                _, state = jax.block_until_ready(apply(state, ROWS))
                manager.save(state)
        _, state = apply(manager.restore(t.init(key, ROWS)), ROWS)
        found[placement] = listed(state)

    t = jv.transform(lambda: frozen_tables(strategy))
    state = t.init(key)
    with jv.checkpoint.Manager(f"{folder}/frozen", None, background=True) as manager:
        manager.save(state)
        manager.save(state)
        manager.save(state.replace({"sharded": CHANGED_TABLE}))

    def add(rows):
        jv.variable(np.full(9, process + 1.0), name="start", sharded=True)
        total = jv.variable(0, name="total", synchronization="on_read", aggregation="sum")
        total.assign_add(rows.sum())
        return jax.random.uniform(jv.next_key())

    with jv.Store(seed=process) as store:
        own = strategy.distribute_batch(np.arange(4) + 10 * process, local=True)
        draws = jv.function(strategy.run)(add, (own,))
        found["draws"] = [float(draw) for draw in strategy.local_results(draws)]
        found["copies"] = [int(copy) for copy in store.state.components("total")]
        found["store"] = listed(store.state.replace({"total": 7}))

    with jv.Store(), strategy.scope():
        rows = np.arange(2**20 + 4, dtype=np.int32)  # More than one exchange carries.
        found["large"] = bool((np.asarray(jv.variable(rows + process, sharded=True)) == rows).all())

    def drift(x):
        strategy.run(lambda: jv.variable(0.0, name="v").assign(x))

    t = jv.transform(jv.debug.check_mirrored(drift))
    try:
        jax.block_until_ready(jax.jit(t.apply)(t.init(key, 0.0), np.float32(process)))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        found["drift"] = str(error).strip().splitlines()[-1]

    if process == 0:
        try:
            jv.checkpoint.save(f"{folder}/alone", state, timeout=0.5)
        except TimeoutError as error:
            found["alone"] = str(error)
    strategy.reduce("sum", own).block_until_ready()
    jv.checkpoint.save(f"{folder}/alone", store)
    try:
        jv.checkpoint.save(folder, store)
    except OSError as error:
        found["refused"] = str(error)
    print(f"\n{json.dumps(found)}")


if __name__ == "__main__":
    address, process = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, process, **options)
    main(process, sys.argv[3])
    # At exit JAX raises the failed check's error again, and so never gets to this.
    jax.distributed.shutdown()
