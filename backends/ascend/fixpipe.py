"""What a cube unit does to its result by itself: the bias in L0C, and FixPipe's stages where it has them."""

from collections.abc import Sequence

from eqfuse.backends.ascend.chip import Core
from eqfuse.backends.ascend.products import channels
from eqfuse.backends.members import Member
from eqfuse.backends.template import Outline
from eqfuse.egraph.operators import Form, Kind, Stage
from eqfuse.egraph.terms import Refusal, Value

# Plain integers, because arithmetic on flags is slow.
_BIAS, _SCALE, _COMBINE = Stage.BIAS.value, Stage.SCALE.value, Stage.COMBINE.value
_FIXPIPE = (Stage.BIAS | Stage.SCALE | Stage.CONVERT | Stage.RECTIFY).value
_STAGES = {Core.COUPLED: _BIAS, Core.SEPARATED: _FIXPIPE, Core.BOTH: _FIXPIPE | Stage.CLIP.value | _COMBINE}
_ACTIVATIONS = (Stage.RECTIFY | Stage.CLIP).value


def absorbed(core: Core, cube: Member, found: Outline, with_bias: bool = True) -> dict[Member, Stage]:
    """The members that need no vector unit, and the stage that runs each. A result passes each stage once."""
    has_bias = cube.node.input(cube.operator.bias) is not None if cube.operator.bias else False
    left = _STAGES[core] & ~(_BIAS * (has_bias or not with_bias))
    if not cube.writes[0].dtype.is_integer():
        left &= ~_SCALE
    ahead = {cube.writes[0]: left}  # the stages that each value can still pass
    stages = {}
    for member in found.members:
        inside = [value for value in member.reads if value in ahead]
        if len(inside) != 1:
            continue
        left = ahead[inside[0]]
        if member.kind is Kind.VIEW:
            ahead[member.writes[0]] = left
        elif stage := _stage(member, left, [value for value in member.reads if value is not inside[0]], cube, found):
            stages[member] = Stage(stage)
            spent = _ACTIVATIONS | _SCALE if stage & _ACTIVATIONS else stage
            ahead[member.writes[0]] = left & ~(spent | _BIAS)
    return stages


def _stage(member: Member, left: int, others: Sequence[Value], cube: Member, found: Outline) -> int:
    """Which of the stages that are `left` can run a member with these `others` as operands, or 0."""
    stages = member.operator.stage.value & left
    if not stages or not found.computed.isdisjoint(others):
        return 0
    per_channel = all(_is_vector(value) and _channels_of(value, member) == channels(cube) for value in others)
    if stages & _BIAS and per_channel:
        return _BIAS
    if stages & _COMBINE:
        return _COMBINE
    scalars = all(value.elements == 1 for value in others)
    return stages & ~_BIAS if per_channel or scalars or not member.operator.broadcasts else 0


def beyond_fixpipe(cube: Member, found: Outline) -> Refusal | None:
    """Why a separated core cannot run these members, nor any kernel that has them all."""
    arithmetic = []
    for member in found.members:
        if member.kind is Kind.ELEMENTWISE:
            if not member.operator.stage.value & _FIXPIPE or (
                member.operator.broadcasts and sum(not _is_vector(value) for value in member.reads) > 1
            ):
                return needs_vector_core(member, cube)
            arithmetic.append(member)
        elif member.form is Form.LOOKUP or member.scrambles:
            return needs_vector_core(member, cube)
        elif (member.turns or member.form is Form.JOIN) and member.writes[0] in found.anchored:
            return needs_vector_core(member, cube)  # FixPipe stores its own rows, and nothing else
    if following := [member for member in arithmetic if member.writes[0] in found.anchored]:
        stages = absorbed(Core.SEPARATED, cube, found)
        for member in following:
            if member not in stages:
                return needs_vector_core(member, cube)
    return None


def needs_vector_core(member: Member, cube: Member) -> Refusal:
    return Refusal(f"FixPipe cannot run {member.node.name} there, and {cube.node.name}'s core has no vector unit")


def _is_vector(value: Value) -> bool:
    return value.elements == max(value.sizes, default=1)


def _channels_of(vector: Value, member: Member) -> tuple[int, int]:
    """The length of a broadcast vector, and how many elements of the result lie between its entries."""
    stride = 1
    for own, whole in zip(reversed(vector.sizes), reversed(member.writes[0].sizes), strict=False):
        if own != 1:
            return own, stride
        stride *= whole
    return 1, 1
