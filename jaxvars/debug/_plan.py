"""Estimating a step's memory and traffic, without running it."""

import dataclasses
import html
from typing import Any

import jax

from jaxvars._inner import (
    Reason,
    Saving,
    Spec,
    Transformed,
    aligned,
    as_if_placed,
    layout_of,
    listening,
    model_size,
)
from jaxvars._support.trees import is_array, partition
from jaxvars.debug._traffic import Traffic, traffic_in


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The compiler's estimate of a step that donates its state. Sizes are bytes on one device.

    Attributes:
        devices: The number of devices.
        weights: The trainable variables, and those that a creator froze.
        slots: The optimizers' variables.
        others: The other variables, and the step's arguments and results.
        temporaries: What the step needs besides, at its peak.
        traffic: For each kind of collective and mesh axis: `kind`, `axis`, `calls` and `bytes`.
        reasons: For each saving that jaxvars gave up on: its `cost`, `why`, and at which `line`.
        savings: For each thing that `limit_memory` did: `what`, at which `line`, how many `times`.
    """

    devices: int
    weights: int
    slots: int
    others: int
    temporaries: int
    traffic: tuple[Traffic, ...]
    reasons: tuple[Reason, ...] = ()
    savings: tuple[Saving, ...] = ()

    @property
    def total(self) -> int:
        """The memory that each device needs."""
        return self.weights + self.slots + self.others + self.temporaries

    def __repr__(self) -> str:
        parts = [*map(aligned, self._tables()), map(str, self.savings), map(str, self.reasons)]
        return "\n\n".join(filter(None, map("\n".join, parts)))

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        rows = (
            row(head, "th") + "".join(row(x, "td") for x in rest) for head, *rest in self._tables()
        )
        notes = (f"<p>{html.escape(str(x))}</p>" for x in (*self.savings, *self.reasons))
        return "".join([*(f"<table>{table}</table>" for table in rows), *notes])

    def _tables(self) -> list[list[tuple[str, ...]]]:
        kinds = ("weights", "slots", "others", "temporaries", "total")
        memory: list[tuple[str, ...]] = [(f"memory on each of {self.devices} device(s)", "MiB")]
        memory += [(kind, _mebibytes(getattr(self, kind))) for kind in kinds]
        moved: list[tuple[str, ...]] = [("collective", "axis", "calls", "MiB per step")]
        moved += [(x.kind, x.axis, f"{x.calls:,}", _mebibytes(x.bytes)) for x in self.traffic]
        return [memory, moved] if self.traffic else [memory]


def plan(transformed: Transformed[Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Compile `transformed.apply` for these arguments, and report its memory and its collectives.

    No variable is made, so the model may be larger than this machine. An argument may be a
    `jax.ShapeDtypeStruct`.

    >>> optimizer = jv.optim.Adam()
    >>> step = lambda x: optimizer.minimize(lambda: (x @ jv.get_variable("w", (512, 512))).sum())
    >>> found = jv.debug.plan(jv.transform(step), jax.ShapeDtypeStruct((8, 512), "float32"))
    >>> found.weights // 2**20, found.slots // 2**20
    (1, 2)
    """
    if not isinstance(transformed, Transformed):
        raise TypeError(f"`plan` takes what `jv.transform(step)` returns, not {transformed!r}.")
    arrays, rest = partition(
        (args, kwargs), lambda x: is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    )

    def call(fn: Any, first: Any, arrays: list[Any]) -> Any:
        args, kwargs = rest.fill(arrays)
        return fn(first, *args, **kwargs)

    like = jax.eval_shape(lambda arrays: call(transformed.init, jax.random.key(0), arrays), arrays)
    mesh, sizes = layout_of(like).mesh, dict.fromkeys(("weights", "slots", "others"), 0)
    state, of_variables = as_if_placed(like)
    for spec, size in of_variables:
        sizes[_role(spec)] += size
    step = jax.jit(
        lambda *inputs: call(transformed.apply, *inputs), donate_argnums=0, keep_unused=True
    )
    with listening() as heard:
        compiled: Any = step.lower(state, arrays).compile()
    memory, devices = compiled.memory_analysis(), mesh.size if mesh else 1
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    sizes["others"] = held - sizes["weights"] - sizes["slots"]
    traffic = traffic_in(compiled.as_text(), model_size(mesh), devices)
    sizes["temporaries"] = memory.temp_size_in_bytes
    reasons = tuple(x for x in heard if isinstance(x, Reason))
    savings = tuple(x for x in heard if isinstance(x, Saving))
    return Plan(devices, **sizes, traffic=traffic, reasons=reasons, savings=savings)


def _role(spec: Spec) -> str:
    if spec.trainable or spec.frozen:
        return "weights"
    return "slots" if spec.belongs_to("optimizer") else "others"


def _mebibytes(count: int) -> str:
    return f"{count / 2**20:,.1f}"
