"""Computing the results of a region a block at a time, and each block again for the gradient."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import convert_element_type_p

from jaxvars._ir import walk
from jaxvars._ir.slicing import variables_in
from jaxvars._rewrites.memory.cutting import totals
from jaxvars._rewrites.memory.cutting.axes import Cuts, shape_of
from jaxvars._rewrites.memory.cutting.cuts import Block, Blocks, Cut
from jaxvars._rewrites.memory.cutting.strips import Piece, Strip, Uncuttable
from jaxvars._rewrites.memory.estimating import size_of, work_of
from jaxvars._support.convert import widened

#: Each block reads the whole operands again. It does this many operations for each element, or
#: a product would wait for memory.
_LEAST_INTENSITY = 512
#: With fewer elements than this in a block, the loop itself takes the time.
_LEAST_ELEMENTS = 2**20
#: There are at least so many blocks, if there are so many rows.
_LEAST_BLOCKS = 4
#: No value with this share of the largest one's elements may be computed whole in a block.
_NEARLY = 0.9


class _Result(NamedTuple):
    """One way to compute a result: in blocks, or as the total of the equation that makes it."""

    var: core.Var
    length: int
    pieces: list[Piece]
    total: core.JaxprEqn | None = None


@dataclasses.dataclass(frozen=True)
class Loop:
    """Computes some results of a region, from all of the region's inputs."""

    results: list[_Result]
    strip: Strip
    blocks: Blocks

    def __call__(self, inputs: Sequence[Any], trained: Collection[int]) -> dict[core.Var, Any]:
        blocks, sums = self.blocks, [x.total for x in self.results if x.total]
        rows = {(i, cut): cut.split(inputs[i], blocks) for i, cut in self.strip.inputs if cut}
        # The gradient of a whole operand is a sum over blocks, in the dtype that it enters with.
        whole = {i: inputs[i] for i, cut in self.strip.inputs if not cut}
        whole = {i: widened(x) if i in trained else x for i, x in whole.items()}

        def compute(first: jax.Array, parts: list[Any]) -> tuple[list[Any], list[Any]]:
            block = Block(jnp.minimum(first, blocks.length - blocks.size), blocks.size)
            given: dict[Any, Any] = dict(zip(rows, parts, strict=True))
            given |= {(i, None): x.astype(inputs[i].dtype) for i, x in whole.items()}
            found = iter(self.strip(block, [given[piece] for piece in self.strip.inputs]))
            shares, kept, counted = [], [], first if blocks.overlap else None
            for result in self.results:
                operands = [next(found) for _ in result.pieces]
                if result.total:
                    cuts = [cut for _, cut in result.pieces]
                    shares.append(totals.share(result.total, cuts, block, counted, *operands))
                else:
                    kept.extend(operands)
            return shares, kept

        def step(so_far: list[Any], item: Any) -> tuple[list[Any], list[Any]]:
            shares, kept = jax.checkpoint(compute, prevent_cse=False)(*item)
            return list(map(totals.combined, sums, so_far, shares)), kept

        items = (jnp.arange(blocks.count) * blocks.size, list(rows.values()))
        added, stacks = map(iter, lax.scan(step, list(map(totals.start, sums)), items))

        def finished(result: _Result) -> jax.Array:
            type_, (_, cut) = walk.aval(result.var), result.pieces[0]
            assert cut is not None
            x = next(added) if result.total else cut.joined(next(stacks), type_.shape, blocks)
            like = {"new_dtype": type_.dtype, "weak_type": type_.weak_type, "sharding": None}
            return convert_element_type_p.bind(x, **like)

        return {result.var: finished(result) for result in self.results}


def loops_for(region: core.Jaxpr, largest: int, fineness: int) -> list[Loop]:
    """As few loops as give all results of `region`, whose largest value has so many elements.

    With a `fineness` of 1, blocks are as small as they can be without slowing the step.

    Raises:
        Uncuttable: If no axis runs through to some result.
    """
    work = work_of(region)

    def loop(results: list[_Result]) -> Loop:
        pieces = [piece for result in results for piece in result.pieces]
        strip = Strip(walk.Body(region, (), ()), pieces, limit=_NEARLY * largest)
        whole = sum(size_of(region.invars[i]) for i, cut in strip.inputs if not cut)
        whole += 2 * sum(size_of(result.var) for result in results if result.total)
        share = max(_LEAST_INTENSITY * whole / work, _LEAST_ELEMENTS / largest)
        return Loop(
            results, strip, _blocks(results[0].length, min(share, 1 / _LEAST_BLOCKS) / fineness)
        )

    def elements_held(one: Loop) -> tuple[float, int]:
        (result,), (length, size) = one.results, one.blocks
        return largest * size / length + (2 * size_of(result.var) if result.total else 0), -length

    groups = collections.defaultdict[int, list[_Result]](list)
    for ways in sorted((_ways(region, var, loop) for var in variables_in(region.outvars)), key=len):
        ways.sort(key=elements_held)
        way = next((x for x in ways if x.blocks.length in groups), ways[0])
        groups[way.blocks.length] += way.results
    return list(map(loop, groups.values()))


def _blocks(length: int, share: float) -> Blocks:
    size = 1 << (max(1, round(length * share)).bit_length() - 1)
    return Blocks(length, -(-length // Blocks(length, size).count))


def _ways(region: core.Jaxpr, var: core.Var, loop: Callable[[list[_Result]], Loop]) -> list[Loop]:
    """A loop for each way to compute `var` that works."""
    ways, refusals = [], []
    maker = next(eqn for eqn in region.eqns if var in eqn.outvars)
    for way in sorted(_candidates(region, var, maker), key=lambda way: -way.length):
        try:
            ways.append(loop([way]))
        except Uncuttable as refusal:
            refusals.append(refusal.eqn)
    if not ways:
        # A reshape only passes the trouble on.
        culprits = (eqn for eqn in refusals if eqn.primitive.name != "reshape")
        raise Uncuttable(next(culprits, maker))
    return ways


def _candidates(region: core.Jaxpr, var: core.Var, maker: core.JaxprEqn) -> Iterator[_Result]:
    reshaped = (eqn.invars[0] for eqn in region.eqns if eqn.primitive.name == "reshape")
    merged = sorted({size for atom in reshaped for size in shape_of(atom)})

    def cuts(size: int) -> Iterator[Cut]:
        """Along all of an axis, or along one that a reshape has merged into either end of it."""
        for length in dict.fromkeys([size, *merged]):
            if 1 < length <= size and size % length == 0:
                yield from (Cut(0, length, inner) for inner in dict.fromkeys([1, size // length]))

    for axis, size in enumerate(shape_of(var)):
        for cut in cuts(size):
            yield _Result(var, cut.length, [(var, cut._replace(axis=axis))])
    is_lookup = maker.primitive.name == "gather" and maker.invars[0] in region.invars
    for axes in () if is_lookup else totals.summed_axes(maker):
        for cut in cuts(shape_of(maker.invars[0])[axes[0] or 0]):
            own: Cuts = [None if axis is None else cut._replace(axis=axis) for axis in axes]
            yield _Result(var, cut.length, list(zip(maker.invars, own, strict=True)), maker)
