"""The share of UB that a kernel's tensors take."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from eqfuse.backends.members import Member
from eqfuse.backends.transfers import Transfers
from eqfuse.egraph.operators import Form, Kind
from eqfuse.egraph.terms import Value

_VIEW, _MOVEMENT = Kind.VIEW, Kind.MOVEMENT


class Buffers(NamedTuple):
    """Bytes of UB if the whole kernel were one tile. A real tile takes its share of the first two."""

    queued: int  # loads and stores, each in a buffer of its own that double buffering doubles
    temporary: int  # the most intermediate results that are live at once
    resident: int  # small inputs that every tile needs whole
    queues: int

    def needed(self, share: float, double_buffered: bool) -> float:
        return (self.queued * (1 + double_buffered) + self.temporary) * share + self.resident


def buffers(members: Sequence[Member], moved: Transfers, in_place: Container[Member] = (), small: int = 0) -> Buffers:
    """The buffers of `members`. Those `in_place` run in the cube unit; inputs up to `small` bytes stay resident.

    Every operator runs as early as its operands allow, and may overwrite one that dies there. That schedule does not
    depend on the order in which the members are listed.
    """
    nbytes = moved.nbytes
    home: dict[Value, Value] = {}  # the value whose buffer another one shares
    born: dict[Value, int] = {}
    dies: dict[Value, int] = {}
    loads: set[Value] = set()
    changes = [0] * (len(members) + 2)  # in the live bytes, at each step
    for member in members:
        reads = [home.get(value, value) for value in member.reads] if home else member.reads
        if member.kind is _VIEW or (member.form is Form.BROADCAST and member.writes[0] not in moved.stored):
            home[member.writes[0]] = reads[0]
            continue
        step = 0
        if member not in in_place:
            if member.kind is _MOVEMENT and born.keys().isdisjoint(reads):
                continue  # a strided load
            for value in reads:
                if value not in born:
                    loads.add(value)
                elif born[value] > step:
                    step = born[value]
            step += 1
            for value in reads:
                if dies.get(value, 0) < step:
                    dies[value] = step
        for value in member.writes:
            born[value] = step
        if member.operator.sweeps:  # a norm keeps one copy of the row beside its input
            changes[step] += nbytes[member.writes[0]]
            changes[step + 1] -= nbytes[member.writes[0]]
    for value, step in born.items():
        if value in dies and value not in moved.stored:
            changes[step] += nbytes[value]
            changes[dies[value]] -= nbytes[value]
    live = temporary = queued = resident = 0
    for change in changes:
        live += change
        if live > temporary:
            temporary = live
    for value in loads - moved.stored:
        if nbytes[value] <= small:
            resident += nbytes[value]
        else:
            queued += nbytes[value]
    return Buffers(queued + moved.written, temporary, resident, len(loads | moved.stored))
