"""Kernels without a cube operator: tiles stream from global memory through UB and back."""

import math

from eqfuse.backends.ascend.buffers import buffers
from eqfuse.backends.ascend.chip import BLOCK, Chip
from eqfuse.backends.ascend.effort import Effort
from eqfuse.backends.ascend.timing import memory_time, overlapped, priced
from eqfuse.backends.members import Rows
from eqfuse.backends.template import Outline
from eqfuse.backends.transfers import Transfers
from eqfuse.egraph.kernels import Price
from eqfuse.egraph.terms import Refusal

GRAIN = 1024  # elements: the vendor's kernels start one core for each, until all cores run
_HALF = 2  # bytes of the narrowest element that the vector unit handles


def held_elements(rows: Rows) -> int:
    """The smallest tile that holds whole rows. Rows that lie side by side come a block at a time."""
    return rows.length * min(rows.stride, BLOCK // _HALF)


def price_vector(chip: Chip, found: Outline, moved: Transfers, effort: Effort) -> Price | Refusal:
    members, rows, tuning = found.members, found.rows, chip.tuning
    span = max(1, *[member.elements for member in members])
    smallest = min(span, chip.vector_bytes // _HALF)
    step = smallest  # what cannot be divided between cores
    if rows is not None and found.ends_rows:
        step = max(1, min(span, held_elements(rows)))
    pieces = -(-span // step)
    cores = min(chip.vector_cores, pieces, -(-span // GRAIN))
    mine = min(span, -(-pieces // cores) * step)  # the busiest core's elements

    small = 0
    if rows is not None and found.holds_rows:
        smallest = step
        if rows.number > 1:
            small = max(moved.nbytes[member.reads[0]] for member in members if member.rows) // rows.number
    space = buffers(members, moved, small=small)
    reread = 0
    if (needed := space.needed(smallest / span, False)) > chip.ub_bytes:
        if len(members) > 1:
            return Refusal(f"its smallest tile needs {math.ceil(needed)} bytes of UB, which has {chip.ub_bytes}")
        # A lone operator has to run somehow: in pieces, reading its input again after each reduction.
        reread = members[0].operator.sweeps * sum(members[0].takes[:1])
        space, smallest = buffers(members, moved), 1

    traffic = moved.total + reread
    mixed = 1 - moved.largest / moved.read if moved.read else 0
    memory = memory_time(chip, chip.vector_load_rate * span / mine, traffic + effort.waste, mixed=mixed)
    options = []
    for double_buffered in (True, False):
        per_element = (space.queued * (1 + double_buffered) + space.temporary) / span
        fitting = int((chip.ub_bytes - space.resident) / per_element + 1e-6) if per_element else mine
        if fitting >= smallest or not double_buffered:
            tile = min(mine, max(fitting // smallest, 1) * smallest)
            issued = -(-mine // tile) * (effort.instructions + space.queues)
            vector = (effort.cycles * mine / span + issued * tuning.issue_cycles) / chip.mhz
            busy = overlapped(chip, max(vector, memory), vector + memory, double_buffered)
            options.append((busy, not double_buffered, tile, vector))
    busy, single, tile, vector = min(options)
    return priced(
        tuning.launch_us + tuning.core_launch_us * (cores - 1),
        busy,
        {"vector": vector, "memory": memory},
        traffic,
        tile=[tile],
        cores=cores,
        double_buffered=not single,
        ub_bytes=min(round(space.needed(tile / span, not single)), chip.ub_bytes),
        l0c_bytes=0,
        bytes_read=moved.read + reread,
        bytes_written=moved.written,
        bytes_reloaded=0,
    )
