"""Feeds on which the original runs, found by guessing, and the original's results on them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from eqfuse.verification.copies import editable_copy
from eqfuse.verification.deviation import is_blank
from eqfuse.verification.given import is_sequence
from eqfuse.verification.interface import open_inputs
from eqfuse.verification.roles import usage_of
from eqfuse.verification.runtime import LoadError, RunError, Runtime, RunTimeoutError, Tensors
from eqfuse.verification.sizes import Sizes, Slot, size_guesses
from eqfuse.verification.values import Filler, Style, Trial

_TRIALS = (
    Trial(0, size_variant=0, magnitude=1),
    # Large values reach clipping bounds, and small ones make an epsilon count.
    Trial(1, size_variant=1, magnitude=3, pad_left=True, overrides_defaults=True),
    Trial(2, size_variant=2, magnitude=1 / 64, omits_optionals=True),
)
_TRIAL_FOR_SWITCHES = Trial(3, size_variant=0, magnitude=1, pad_left=True, overrides_defaults=True)
_TRIALS_FOR_BLANKS = (
    *((Trial(4 + variant, variant, magnitude=1), Style.POSITIVE) for variant in (0, 1)),
    (Trial(6, size_variant=0, magnitude=3), Style.ONES),
    (Trial(7, size_variant=1, magnitude=255), Style.POSITIVE),
    (Trial(8, size_variant=0, magnitude=100), Style.VARIED),
)
_GUESSED_RANKS = (2, 3, 4, 1, 0, 5)
_MOST_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Case:
    """A feed and what the original makes of it."""

    feed: Tensors
    sizes: Sizes
    expected: Tensors


class Inventor:
    """Completes the inputs that the user gave, if any, into feeds."""

    def __init__(
        self, model: ir.Model, given: Tensors, input_shapes: Mapping[str, Sequence[int]], priced: Mapping[str, int]
    ) -> None:
        if model.functions:
            with suppress(ValueError, RuntimeError):  # onnxruntime will say what is wrong with it.
                model = editable_copy(model)
        self._inputs = {value.name or "": value for value in open_inputs(model)}
        self._missing = {name: value for name, value in self._inputs.items() if name not in given}
        self._usages = {name: usage_of(value) for name, value in self._inputs.items() if not value.is_initializer()}
        self._given, self._priced = given, priced
        self._shapes = {name: tuple(shape) for name, shape in input_shapes.items()}
        self._shapes |= {name: array.shape for name, array in given.items() if isinstance(array, np.ndarray)}

    def trials(self) -> Sequence[Trial]:
        if not self._missing:
            return _TRIALS[:1]
        switches = sum(value.dtype == ir.DataType.BOOL or value.is_initializer() for value in self._missing.values())
        return (*_TRIALS, _TRIAL_FOR_SWITCHES) if switches > 1 else _TRIALS

    def guesses(self, trial: Trial, styles: Sequence[Style]) -> Iterator[tuple[Tensors, Sizes]]:
        """Feeds for a trial, from the most telling to the most timid."""
        for style in styles if self._missing else styles[:1]:
            seen = []
            for rank in _GUESSED_RANKS:
                slots = [self._slot(name, rank) for name in self._usages]
                if slots in seen:
                    continue
                seen.append(slots)
                for number, sizes in enumerate(size_guesses(slots, self._fixed(), self._priced, trial.size_variant)):
                    if number == 0 or sum(np.prod(slot.shape(sizes), dtype=float) for slot in slots) <= _MOST_ELEMENTS:
                        filler = Filler(slots, sizes, trial, style, np.random.default_rng(trial.number))
                        yield self._feed(filler), sizes

    def _fixed(self) -> Sizes:
        return {
            dim.value: size
            for name, shape in self._shapes.items()
            for dim, size in zip(self._inputs[name].shape or (), shape, strict=False)
            if isinstance(dim, ir.SymbolicDim) and dim.value
        }

    def _slot(self, name: str, guessed_rank: int) -> Slot:
        usage, declared = self._usages[name], self._inputs[name].shape
        if name in self._shapes:
            return Slot(name, self._shapes[name], replace(usage, cache_axis=usage.cache_axis if declared else None))
        dims: list[int | str] = []
        for axis, dim in enumerate([-1] * (usage.rank or guessed_rank) if declared is None else declared):
            label = dim.value if isinstance(dim, ir.SymbolicDim) else dim if dim >= 0 else None
            dims.append(f"{name}[{axis}]" if label in (None, "", "?") else label)
        return Slot(name, tuple(dims), usage)

    def _feed(self, filler: Filler) -> Tensors:
        feed, slots = dict(self._given), {slot.name: slot for slot in filler.slots}
        for name, value in self._missing.items():
            if value.const_value is not None:
                other = filler.other_than(value.const_value.numpy()) if filler.trial.overrides_defaults else None
                if other is not None:
                    feed[name] = other
            elif value.dtype is None:
                raise RunError(f"no value can be invented for input {name!r}, which is not a tensor")
            elif isinstance(value.type, ir.OptionalType) and filler.trial.omits_optionals:
                feed[name] = None
            elif is_sequence(value):
                feed[name] = [filler.array(slots[name], value.dtype) for _ in range(3 + filler.trial.number % 2)]
            else:
                feed[name] = filler.array(slots[name], value.dtype)
        return feed


def find_cases(runtime: Runtime, model: ir.Model, inventor: Inventor) -> list[Case]:
    """One case for each trial that can be made to run. Raises the first RunError if none can."""
    cases: list[Case] = []
    failures: list[RunError] = []

    def attempt(trial: Trial, styles: Sequence[Style]) -> None:
        for feed, sizes in inventor.guesses(trial, styles):
            if sum(isinstance(failure, RunTimeoutError) for failure in failures) >= 2:
                return
            try:
                cases.append(Case(feed, sizes, runtime.run(model, feed)))
                return
            except LoadError:
                raise
            except RunError as failure:
                failures.append(failure)

    for trial in inventor.trials():
        attempt(trial, list(Style))
    if not cases:
        raise failures[0]
    if len(inventor.trials()) > 1:
        for trial, style in _TRIALS_FOR_BLANKS:
            # Mostly blank cases leave too few sizes and values that show anything.
            if any(_blank_in(cases, name) > len(cases) - 2 for name in _outputs_with_elements(model)):
                attempt(trial, [style])
    return cases


def always_blank(model: ir.Model, cases: Sequence[Case]) -> str | None:
    """An output that was empty or all NaN in every case, although the model does not declare it so."""
    return next((name for name in _outputs_with_elements(model) if _blank_in(cases, name) == len(cases)), None)


def _blank_in(cases: Sequence[Case], output: str) -> int:
    return sum(is_blank(case.expected[output]) for case in cases)


def _outputs_with_elements(model: ir.Model) -> list[str]:
    def declared_empty(value: ir.Value) -> bool:
        return value.shape is not None and 0 in value.shape.dims

    inputs = open_inputs(model)
    if inputs and all(map(declared_empty, inputs)):
        return []
    return [value.name or "" for value in model.graph.outputs if not declared_empty(value)]
