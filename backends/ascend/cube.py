"""Kernels around a matrix product or a convolution, priced by the best tiling that their epilogue leaves room for."""

import math
from collections.abc import Callable, Sequence

from eqfuse.backends.ascend.buffers import Buffers, buffers
from eqfuse.backends.ascend.chip import ACCUMULATOR, Chip, Core
from eqfuse.backends.ascend.effort import Effort
from eqfuse.backends.ascend.fixpipe import absorbed, needs_vector_core
from eqfuse.backends.ascend.products import Product
from eqfuse.backends.ascend.tiling import Tiling
from eqfuse.backends.ascend.timing import memory_time, overlapped, priced
from eqfuse.backends.members import Member
from eqfuse.backends.template import Outline
from eqfuse.backends.transfers import Transfers
from eqfuse.egraph.kernels import Price
from eqfuse.egraph.operators import Kind, Stage
from eqfuse.egraph.terms import Refusal

NO_BUFFERS = Buffers(0, 0, 0, 0)


def epilogue(
    chip: Chip, cube: Member, found: Outline, moved: Transfers, effort_of: Callable[[Member], Effort]
) -> tuple[Effort, Buffers] | Refusal:
    """What the members beside `cube` ask of the vector unit and of UB."""
    stages = absorbed(chip.core, cube, found)
    if any(stage is Stage.BIAS and not _only_reader(member, cube, found, moved) for member, stage in stages.items()):
        stages = absorbed(chip.core, cube, found, with_bias=False)  # L0C never holds the result without its bias
    wanted = set(moved.stored)
    after: list[Member] = []
    cycles = instructions = waste = 0.0
    for member in reversed(found.members):
        effort = effort_of(member)
        waste += effort.waste
        if wanted.isdisjoint(member.writes):
            continue  # it only feeds the cube unit, whose loads do its work
        after.append(member)
        if member in stages:
            whole = stages[member] is Stage.COMBINE  # the cube unit loads its other stages' vectors itself
            wanted.update(member.reads if whole else found.anchored.intersection(member.reads))
        elif member is not cube:
            if chip.core is Core.SEPARATED and (member.kind is Kind.ELEMENTWISE or member.turns):
                return needs_vector_core(member, cube)
            wanted.update(member.reads)
            cycles += effort.cycles
            instructions += effort.instructions
    if chip.core is Core.SEPARATED or (chip.core is Core.BOTH and not instructions):
        return Effort(waste=waste), NO_BUFFERS
    return Effort(cycles, instructions, waste), buffers(after[::-1], moved, {cube, *stages})


def _only_reader(bias: Member, cube: Member, found: Outline, moved: Transfers) -> bool:
    """Whether nothing else sees the product before its bias."""
    views = {cube.writes[0]}
    for member in found.members:
        if member is not bias and not views.isdisjoint(member.reads):
            if member.kind is not Kind.VIEW:
                return False
            views.add(member.writes[0])
    return cube.writes[0] not in moved.stored


def price_product(
    chip: Chip, product: Product, tilings: Sequence[Tiling], moved: Transfers, effort: Effort, space: Buffers
) -> Price | Refusal:
    results = max(product.batch * product.m * product.n, 1)
    once = moved.total + effort.waste
    weights = min(product.right_bytes * product.weights, moved.read)
    issued = (effort.instructions + space.queues) * chip.tuning.issue_cycles
    coupled = chip.core is Core.COUPLED
    best, least = None, math.inf
    for tiling in tilings:
        if tiling.floor >= least:
            break
        share = min(tiling.m, product.m) * min(tiling.n, product.n) / results
        double_buffered = space.needed(share, True) <= chip.ub_bytes
        if not double_buffered and space.needed(share, False) > chip.ub_bytes:
            continue
        vector = (effort.cycles / tiling.spread + issued * tiling.waves) / chip.mhz
        # On a coupled core it is the vector unit that empties L0C.
        vector, fixpipe = (vector + tiling.drain_us, 0.0) if coupled else (vector, tiling.drain_us)
        memory = memory_time(chip, chip.cube_load_rate * tiling.spread, once, weights, tiling.reloaded)
        times = tiling.cube_us, vector, fixpipe, memory
        busy = overlapped(chip, max(times), sum(times), double_buffered)
        if busy < least:
            best, least = (tiling, times, share, double_buffered), busy
    if best is None:
        share = min(min(tiling.m, product.m) * min(tiling.n, product.n) for tiling in tilings) / results
        needed = math.ceil(space.needed(share, False))
        return Refusal(f"its smallest tile needs {needed} bytes of UB, which has {chip.ub_bytes}")
    tiling, times, share, double_buffered = best
    return priced(
        chip.tuning.cube_launch_us,
        least,
        dict(zip(("cube", "vector", "fixpipe", "memory"), times, strict=True)),
        moved.total,
        tile=[tiling.m, tiling.k, tiling.n],
        cores=min(chip.cube_cores, round(tiling.spread * tiling.waves)),
        double_buffered=double_buffered,
        ub_bytes=round(space.needed(share, double_buffered)),
        l0c_bytes=tiling.m * tiling.n * ACCUMULATOR,
        bytes_read=moved.read,
        bytes_written=moved.written,
        bytes_reloaded=round(tiling.reloaded),
    )
