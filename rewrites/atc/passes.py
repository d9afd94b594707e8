"""What an ATC pass is. `table` has the passes themselves."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from enum import Enum, Flag, StrEnum, auto
from functools import cached_property
from typing import TypeAlias

from eqfuse.egraph.patterns import Call, Either, Pattern
from eqfuse.egraph.rules import Match, Switch
from eqfuse.egraph.terms import Node
from eqfuse.egraph.variants import core
from eqfuse.rewrites.atc.flow import Flow
from eqfuse.rewrites.atc.pieces import is_static

UNLISTED = 8000  # the priority of a pass that ATC's own configuration does not rank
LAST = 10**6
_DOWN = (range(2000, 3000), range(5000, 6000))  # the user's band and the built-in one, which run after the unlisted

_Needs: TypeAlias = frozenset[frozenset[str]]  # one operator of each set


class Stage(StrEnum):
    """The sections of a switch file, in the order in which ATC runs them."""

    GRAPH = "GraphFusion"
    UB = "UBFusion"


class Chips(Flag):
    """Families of chips, named as a platform file's `Short_SoC_version`."""

    Ascend310 = auto()
    Ascend310P = auto()
    Ascend310B = auto()
    Ascend910 = auto()
    Ascend910B = auto()  # Atlas A2
    Ascend910_93 = auto()  # Atlas A3


_NICKNAMES = {Chips.Ascend910B: "A2", Chips.Ascend910_93: "A3"}  # the chip called Ascend910B is no A2
EVERY_CHIP = ~Chips(0)
COUPLED = Chips.Ascend310 | Chips.Ascend310P | Chips.Ascend310B | Chips.Ascend910
SEPARATED = Chips.Ascend910B | Chips.Ascend910_93
FIXPIPE = SEPARATED | Chips.Ascend310B


class Readers(Enum):
    """Who may read the values inside a match."""

    ONE = auto()  # the next node of a chain
    INSIDE = auto()  # any nodes of the match
    SEVERAL = auto()  # some elementwise result has several readers, in the match or not
    ANY = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class Pass(Switch):
    """Makes one kernel of each match of `pattern`; or, if it has `rules`, is ATC's name for those rules of ours."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    family: str = "atc"
    stage: Stage
    priority: int
    pattern: Pattern
    aliases: tuple[str, ...] = ()
    chips: Chips = EVERY_CHIP  # in the rules of a run, just the family of its chip
    switchable: bool = True
    static: bool = False  # takes only static shapes
    readers: Readers = Readers.ONE
    check: Callable[[Match, Flow], bool] | None = None
    rules: tuple[str, ...] = ()
    detours: tuple[str, ...] = ()  # rules that lead to the same result, and so go off with the pass
    into_conv: bool = False  # the last node of a match vanishes into its Conv, so later passes see the Conv alone
    in_place: bool = False  # `pattern` is each operand of a Concat, which then launches no kernel: see `strides`

    @property
    def rank(self) -> tuple[bool, int]:
        """Sorts passes in the order in which they run."""
        return self.stage is Stage.UB, self.priority + 10_000 * any(self.priority in band for band in _DOWN)

    def remarks(self) -> Iterator[str]:
        """What a list of rules says beside its description."""
        yield self.stage
        if self.rules:
            yield f"ATC's name for {', '.join(self.rules)}"
        if self.aliases:
            yield f"also {', '.join(self.aliases)}"
        if self.chips != EVERY_CHIP:
            yield f"only on {', '.join(_NICKNAMES.get(family, str(family.name)) for family in self.chips)}"
        if self.static:
            yield "only static shapes"
        if not self.switchable:
            yield "always on"

    def takes_shapes_of(self, nodes: Sequence[Node]) -> bool:
        return not self.static or all(is_static(node.output) for node in nodes)

    @cached_property
    def roots(self) -> frozenset[str]:
        """The operators that a match can end in."""
        return frozenset().union(*(call.head.names for call in _calls(self.pattern)))

    def could_match(self, operators: Set[str]) -> bool:
        """Whether a match could consist of these operators alone: a quick test that saves most of the matching."""
        return any(not any(map(operators.isdisjoint, needs)) for needs in self._options)

    @cached_property
    def _options(self) -> set[_Needs]:
        return _options(self.pattern, {})


def in_order(passes: Sequence[Pass]) -> list[Pass]:
    return sorted(passes, key=lambda atc_pass: atc_pass.rank)


def _calls(pattern: Pattern) -> list[Call]:
    pattern = core(pattern)
    if isinstance(pattern, Either):
        return [call for option in pattern.options for call in _calls(option)]
    return [pattern] if isinstance(pattern, Call) else []


def _options(pattern: Pattern, known: dict[int, set[_Needs]]) -> set[_Needs]:
    """What the pattern needs of a graph, in each of its least demanding forms."""
    pattern = core(pattern)
    if id(pattern) not in known:  # chains share their tails, which would otherwise be walked exponentially often
        found: set[_Needs] = {frozenset()}
        if isinstance(pattern, Either):
            found = {needs for option in pattern.options for needs in _options(option, known)}
        elif isinstance(pattern, Call):
            found = {frozenset([pattern.head.names])}
            for operand in pattern.operands:
                found = {own | more for own in found for more in _options(operand, known)}
        known[id(pattern)] = {needs for needs in found if not any(other < needs for other in found)}
    return known[id(pattern)]
