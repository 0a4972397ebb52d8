"""Compiles a transformer under each placement: `python benchmarks/placements.py`.

It prints each device's memory beside that of hand-written JAX, and then plans 7 billion parameters.
"""

import resource
import time

import jax
import method
from large_model import Transformer, by_hand, in_jaxvars

from jaxvars.debug._traffic import Traffic, traffic_in

#: For each placement: whether it is sharded, the devices in a replica, and the other options.
PLACEMENTS = {
    "mirrored": (False, 1, {}),
    "sharded slots": (False, 1, {"shard_slots": True}),
    "sharded": (True, 1, {}),
    "sharded, unrolled": (True, 1, {"scanned": False}),
    "sharded, with a loss scale": (True, 1, {"loss_scale": "dynamic"}),
    "sharded, with clipping": (True, 1, {"clip_norm": 1.0}),
    "tensor parallel over 4": (False, 4, {}),
    "both": (True, 4, {}),
}
SEVEN_BILLION = Transformer(32, 4096, 18432, 32, 32000, batch=64, length=2048)


def moved(traffic: tuple[Traffic, ...]) -> str:
    sizes = (
        sum(x.bytes for x in traffic if (x.axis == "replica") == is_replica)
        for is_replica in (True, False)
    )
    return " + ".join(f"{size / 2**20:.1f}" for size in sizes)


def compare() -> None:
    method.devices(8)
    print(
        f"JAX {jax.__version__}. MiB on each of 8 devices; traffic is between + within replicas.\n"
    )
    print(
        "| Placement | By hand | jaxvars | Traffic by hand | Traffic of jaxvars |\n"
        + "|---" * 5
        + "|"
    )
    for name, (sharded, size, options) in PLACEMENTS.items():
        ours, theirs = in_jaxvars(Transformer(), sharded, size, **options), ["", ""]
        if not options:
            compiled = by_hand(Transformer(), sharded, size)
            memory = compiled.memory_analysis()
            theirs[0] = f"{(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20:.1f}"
            theirs[1] = moved(traffic_in(compiled.as_text(), size, 8))
        cells = [name, theirs[0], f"{ours.total / 2**20:.1f}", theirs[1], moved(ours.traffic)]
        print(f"| {' | '.join(cells)} |", flush=True)


def plan_seven_billion() -> None:
    method.devices(64)
    start = time.process_time()
    print(f"\n{in_jaxvars(SEVEN_BILLION, True, 8)}\n")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    print(f"Planning took {time.process_time() - start:.1f} CPU-seconds and {peak:.0f} MiB.")


if __name__ == "__main__":
    method.in_new_process(compare)
    method.in_new_process(plan_seven_billion)
