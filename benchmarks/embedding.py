"""Times a step on a large table against hand-written row updates in JAX.

python benchmarks/embedding.py [--columns ...] [--contenders ...] [--rows N] [--rounds N]
"""

import argparse
import sys
from collections.abc import Sequence

import method
from embedding_contenders import COLUMNS, CONTENDERS, Jitted, jaxvars_apply
from embedding_job import BATCHES, WIDTH, Data

# Each batch comes three times, so losses show a row's update, and the accumulator that it left.
CHECKED_STEPS = 3 * BATCHES
TOLERANCE = 2e-5
GROWN = "jaxvars, grown"


def round_length(step: method.Step) -> int:
    """The steps that fill a round. A dense step takes one by itself."""
    return max(1, int(method.ROUND_SECONDS / method.seconds_per_step(step, BATCHES)))


def measure(
    column: str, names: Sequence[str], rows: int, growth: int, rounds: int
) -> tuple[method.Times, dict[str, float]]:
    """The step times, and the compiled steps' temporaries as shares of their tables."""
    data = Data.draw(rows)
    placement = (method.devices(COLUMNS[column].device_count), COLUMNS[column].sharded)
    steps = {name: CONTENDERS[name].make(data, *placement) for name in names}
    if growth and "jaxvars" in names:
        steps[GROWN] = jaxvars_apply(data.grown(growth), *placement)
    method.check_losses(steps, CHECKED_STEPS, TOLERANCE)
    lengths = {name: round_length(step) for name, step in steps.items()}
    shares = {
        name: step.temporary_bytes() / data.table.nbytes
        for name, step in steps.items()
        if name != GROWN and isinstance(step, Jitted)
    }
    return method.take_turns(steps, lengths, rounds), shares


def main() -> None:
    installed = method.installed(CONTENDERS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", nargs="+", choices=list(COLUMNS), default=list(COLUMNS))
    parser.add_argument("--contenders", nargs="+", choices=installed, default=installed)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument(
        "--growth", type=int, default=10, help="also time jaxvars at this multiple; 0 skips that"
    )
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    chosen = list(dict.fromkeys(["baseline", *options.contenders]))
    rows, growth = options.rows, options.growth
    method.print_setting(CONTENDERS)
    print(f"A table of {rows:,} x {WIDTH}. The baseline's is mirrored in the sharded column too.")

    warm, grown, temporaries = {}, {}, {}
    for column in options.columns:
        title = COLUMNS[column].title
        print(f"Measuring {title}", file=sys.stderr)
        names = [name for name in chosen if column in CONTENDERS[name].columns]
        times, shares = method.in_new_process(measure, column, names, rows, growth, options.rounds)
        if GROWN in times:
            grown[title] = {"jaxvars": method.ratios(times.pop(GROWN), times["jaxvars"])}
        warm[title] = method.over_baseline(times)
        temporaries[title] = {name: f"{share:.2%}" for name, share in shares.items()}
    method.print_table("Step time over the baseline's: median (quartiles)", warm, chosen)
    if grown:
        method.print_table(f"Step time at {growth * rows:,} rows over that at {rows:,}", grown)
    method.print_table("Temporary bytes on each device over the table's", temporaries, chosen)


if __name__ == "__main__":
    main()
