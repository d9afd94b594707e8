"""The ways to cut a matrix product into tiles that fit L0A, L0B, L0C and L1."""

from collections.abc import Iterator
from typing import NamedTuple

from eqfuse.backends.ascend.chip import ACCUMULATOR, CUBE_SIDE, Chip
from eqfuse.backends.ascend.products import Product, block_depth, round_up

_LONGEST_SIDE = 512  # a longer one could not be double-buffered in any chip's L0A


class Tiling(NamedTuple):
    floor: float  # no kernel with these tiles is busy for less time, whatever follows the product
    m: int
    k: int
    n: int
    waves: int  # tiles on the busiest core
    spread: float  # how many cores' worth of work runs at once
    cube_us: float
    drain_us: float  # moving the results out of L0C
    reloaded: float  # bytes of the factors that are loaded more than once


def tilings(product: Product, chip: Chip) -> list[Tiling]:
    """Every tiling that fits, the most promising first. There is one even if a single block does not fit."""
    batch, size, tuning = max(product.batch, 1), product.size, chip.tuning
    depth = block_depth(size)
    m, k, n = max(product.m, 1), round_up(max(product.k, 1), depth), max(product.n, 1)
    if size <= 2 or (size == 4 and chip.fp32_cube):
        macs = CUBE_SIDE * CUBE_SIDE * depth * tuning.cube_efficiency
    else:  # the cube has no such type
        macs = chip.vector_bytes / size * tuning.vector_efficiency
    once = product.left_bytes + product.right_bytes
    columns = list(_sides(n))
    found = []
    for tile_m, down in _sides(m):
        for tile_n, across in columns:
            # Both factors are double-buffered in L0 and in L1.
            room = min(chip.l0a_bytes / tile_m, chip.l0b_bytes / tile_n, chip.l1_bytes / (tile_m + tile_n))
            tile_k = min(k, int(room / (2 * size)) // depth * depth)
            results = tile_m * tile_n * ACCUMULATOR
            if (not tile_k or results > chip.l0c_bytes) and (tile_m > CUBE_SIDE or tile_n > CUBE_SIDE):
                break
            tile_k = max(tile_k, depth)
            tiles = batch * down * across
            waves = -(-tiles // chip.cube_cores)
            feeding = k * size * (tile_m / chip.l0a_rate + tile_n / chip.l0b_rate)
            cycles = max(tile_m * tile_n * k / macs, feeding) + -(-k // tile_k) * tuning.issue_cycles
            drain = results / chip.l0c_rate
            if 2 * results > chip.l0c_bytes:  # the next tile has to wait for the accumulator
                cycles += drain
            reloaded = _reloaded(product, chip, batch, down, across)
            cube_us, spread = waves * cycles / chip.mhz, tiles / waves
            floor = max(cube_us, (once + reloaded) / (chip.cube_load_rate * spread * chip.mhz * tuning.l2_efficiency))
            found.append(
                Tiling(floor, tile_m, tile_k, tile_n, waves, spread, cube_us, waves * drain / chip.mhz, reloaded)
            )
    return sorted(found)


def _sides(length: int) -> Iterator[tuple[int, int]]:
    """Tile sides that cut `length` evenly into whole blocks, shortest first, each with the number of tiles."""
    limit = CUBE_SIDE
    while limit <= _LONGEST_SIDE:
        count = -(-length // limit)
        yield round_up(-(-length // count), CUBE_SIDE), count
        if count == 1:
            return
        limit *= 2


def _reloaded(product: Product, chip: Chip, batch: int, down: int, across: int) -> float:
    """Each tile loads a strip of both factors, except that a core can keep one strip in half of its L1."""
    left, right = product.left_bytes, product.right_bytes
    loaded = left * across + right * down
    if 2 * left <= chip.l1_bytes * batch * down:
        sharing = min(across, -(-chip.cube_cores // (batch * down)))
        loaded = min(loaded, left * sharing + right * down)
    if 2 * right <= chip.l1_bytes * batch * across:
        sharing = min(down, -(-chip.cube_cores // (batch * across)))
        loaded = min(loaded, left * across + right * sharing)
    return loaded - left - right
