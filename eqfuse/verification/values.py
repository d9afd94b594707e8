"""The elements of an invented input."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from eqfuse.verification.roles import Role
from eqfuse.verification.sizes import Sizes, Slot, cached_length, sequence_length

_WORDS = np.array(["", "a", "the", "Cat", "two words", "0", "-1.5", "naïve"], object)
_NUMERALS = np.array(["0", "1", "2", "7"], object)


class Style(Enum):
    """From the values that show the most to those that are the most likely to run."""

    VARIED = auto()
    POSITIVE = auto()
    ONES = auto()
    ZEROS = auto()


@dataclass(frozen=True)
class Trial:
    """One of the situations in which the models are compared."""

    number: int
    size_variant: int
    magnitude: float
    pad_left: bool = False
    overrides_defaults: bool = False
    omits_optionals: bool = False


@dataclass(frozen=True)
class Filler:
    """Makes the arrays of one feed."""

    slots: Sequence[Slot]
    sizes: Sizes
    trial: Trial
    style: Style
    rng: np.random.Generator

    def array(self, slot: Slot, dtype: ir.DataType) -> NDArray[Any]:
        shape = slot.shape(self.sizes)
        if dtype == ir.DataType.STRING:
            return np.array(self.rng.choice(_WORDS if self.style is Style.VARIED else _NUMERALS, shape), object)
        elements = self._for_role(slot, shape, dtype)
        if elements is None:
            elements = self._data(slot, shape, dtype)
        return np.asarray(elements).astype(dtype.numpy(), order="C")

    def other_than(self, default: NDArray[Any]) -> NDArray[Any] | None:
        """A value near an input's default, with the same signs so that a variance stays valid; None to keep it."""
        if default.dtype.kind in "OSU" or self.style is Style.ZEROS:
            return None
        if default.dtype.kind in "biu":
            if self.style is not Style.VARIED:
                return None
            return np.asarray(~default if default.dtype.kind == "b" else default + 1, default.dtype)
        change = self.rng.uniform(0.1, 0.3, default.shape)
        return np.where(default == 0, change, default.astype(np.float64) * (1 - change)).astype(default.dtype)

    def _for_role(self, slot: Slot, shape: tuple[int, ...], dtype: ir.DataType) -> Any:
        """The values that the role calls for. None leaves it to the style, in case the role was misjudged."""
        role, size = slot.usage.role, int(np.prod(shape))
        if role is Role.TARGET_SHAPE and self.style is not Style.ONES:
            return np.where(np.arange(size) == self.trial.number % max(size, 1), -1, 1).reshape(shape)
        if role is Role.AXES and self.style is not Style.ONES:
            return np.arange(size).reshape(shape)
        if self.style in (Style.ONES, Style.ZEROS) or size == 0:
            return None
        bound = min((self.sizes.get(b, 2) if isinstance(b, str) else b for b in slot.usage.bounds), default=2**31)
        match role:
            case Role.POSITIONS:
                steps = np.arange(shape[-1]) if shape else 0
                return np.broadcast_to((steps + (cached_length(self.slots, self.sizes) or 0)) % max(bound, 1), shape)
            case Role.INDEX:
                return self.rng.integers(0, max(min(bound, int(dtype.max) if dtype.is_integer() else bound), 1), shape)
            case Role.LENGTH:
                longest = max(sequence_length(self.slots, self.sizes, slot) or 5, 1)
                return np.append(longest, self.rng.integers((longest + 1) // 2, longest + 1, size - 1)).reshape(shape)
            case Role.START:
                return np.full(shape, self.trial.number % 2 if self.style is Style.VARIED else 0)
            case Role.COUNT:
                return 2 + (np.arange(size).reshape(shape) + self.trial.number) % 3
            case Role.MASK if shape:
                return self._padding_mask(shape)
            case Role.ADDITIVE_MASK if shape:
                return np.where(self._padding_mask(shape), 0, float(dtype.min))
            case Role.FACTOR if self.style is Style.POSITIVE and size in (4, 5):
                return np.where(np.arange(size) < 2, 1, 1.5).reshape(shape)  # Resize keeps batch and channels.
            case Role.FACTOR:
                return self.rng.uniform(0.5, 1, shape)
        return None

    def _padding_mask(self, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Rows with different amounts of padding, and at least one token each."""
        length = shape[-1]
        rows = np.arange(int(np.prod(shape[:-1]))).reshape(*shape[:-1], 1)
        padding = np.array([length * 2 // 3, 0, length // 3])[rows % 3]
        mask: NDArray[np.bool_] = np.arange(length) >= padding
        return mask if self.trial.pad_left else mask[..., ::-1]

    def _data(self, slot: Slot, shape: tuple[int, ...], dtype: ir.DataType) -> Any:
        if dtype == ir.DataType.BOOL and np.prod(shape) == 1 and self.style is Style.VARIED:
            switches = [other for other in self.slots if np.prod(other.shape(self.sizes)) == 1]
            return np.full(shape, _switch(switches.index(slot), self.trial.number))
        if self.style is Style.ZEROS and not dtype.is_floating_point():
            return np.zeros(shape)
        if self.style is Style.ONES and not dtype.is_floating_point():
            return np.ones(shape)
        if dtype == ir.DataType.BOOL:
            return self.rng.random(shape) < 0.5
        if dtype.is_integer():
            if self.style is Style.POSITIVE:
                return self.rng.integers(1, min(4, int(dtype.max) + 1), shape)
            low, high = (int(dtype.min), int(dtype.max)) if dtype.bitwidth <= 8 else (-9 * dtype.is_signed(), 9)
            numbers = self.rng.integers(low, high + 1, shape)
            return np.where(numbers == 0, 1, numbers) if slot.usage.role is Role.DIVISOR else numbers
        if self.style is Style.VARIED:
            return self.rng.standard_normal(shape) * self.trial.magnitude
        return self.rng.uniform(0.05, 0.95, shape) * self.trial.magnitude + (self.style is Style.ONES)


def _switch(position: int, trial: int) -> bool:
    """Each switch takes both values in three trials, and neighbours take all four combinations in four."""
    return (0b0101, 0b0011, 0b1001)[position % 3] >> trial % 4 & 1 == 1
