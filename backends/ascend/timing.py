"""Global memory, L2, and how the times of a kernel's pipes add up. All times are in microseconds."""

from collections.abc import Mapping
from typing import Any

from eqfuse.backends.ascend.chip import Chip
from eqfuse.egraph.kernels import Price


def memory_time(chip: Chip, rate: float, once: float, weights: float = 0, again: float = 0, mixed: float = 0) -> float:
    """The time to move `once` bytes, `weights` among them, and to load `again` bytes a second time.

    `rate` is the bytes per cycle that the kernel's cores can take from L2 together. `mixed` is the share of the
    bytes read that are not from the largest input.
    """
    if not once:
        return 0.0
    tuning = chip.tuning
    room = tuning.l2_share * chip.l2_bytes
    hits = 1.0 if once <= room else (room / once) ** (1 + tuning.l2_thrashing)
    missed = once - hits * (once - weights * (1 - tuning.weight_hits)) + again * tuning.reload_misses * (1 - hits)
    from_l2 = rate * chip.mhz * tuning.l2_efficiency
    from_memory = min(
        chip.memory_gbps * 1000 * tuning.memory_efficiency / (1 + mixed * tuning.interleave_loss), from_l2
    )
    return missed / from_memory + (once + again - missed) / from_l2


def overlapped(chip: Chip, busiest: float, total: float, double_buffered: bool) -> float:
    """The time of pipes that work `total` between them. With single buffers, each waits for the others."""
    return busiest + (total - busiest) * chip.tuning.serial_share if double_buffered else total


def priced(launch: float, busy: float, pipes: Mapping[str, float], traffic: int, **details: Any) -> Price:
    pipes = {"launch": launch, **pipes}
    details["bound"] = max(pipes, key=pipes.__getitem__)
    # Rounded, so that equal work is an exact tie whatever order it was added up in.
    return Price(round(launch + busy, 9), traffic, pipes, details)
