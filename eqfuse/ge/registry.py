"""The registration decorators, and the passes that they have seen while a file runs."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from eqfuse.ge.passes import DecomposePass, FusionBasePass, PassStage, PatternFusionPass
from eqfuse.ge.rules import Registration
from eqfuse.ge.tensors import UnsupportedError


@dataclass
class Registry:
    passes: list[Registration] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)  # that were being imported when a pass was registered


CURRENT: ContextVar[Registry] = ContextVar("registry")
_serials = itertools.count()


def register_fusion_pass(*, name: str, stage: PassStage, kind: str | None = None) -> Callable[[type], type]:
    return _registering(name, stage, None)


def register_decompose_pass(*, name: str, stage: PassStage, op_types: Sequence[str]) -> Callable[[type], type]:
    if isinstance(op_types, str) or not op_types or not all(isinstance(item, str) for item in op_types):
        raise TypeError('op_types must list the names of operators, as in ["Conv2D"]')
    return _registering(name, stage, list(op_types))


def _registering(name: str, stage: PassStage, op_types: list[str] | None) -> Callable[[type], type]:
    if not isinstance(name, str) or not name:
        raise TypeError("a pass needs a name")
    if stage not in list(PassStage):
        raise TypeError(f"the stage {stage!r} is none of PassStage's: {', '.join(known.name for known in PassStage)}")
    _, _, caller, *outer = inspect.stack(context=0)
    running = {frame.frame.f_globals.get("__name__", "") for frame in (caller, *outer) if frame.function == "<module>"}
    origin = f"{caller.filename}:{caller.lineno}"

    def register(cls: type) -> type:
        if issubclass(cls, DecomposePass) and (types := op_types or cls.op_types):
            cls.op_types = types
        elif issubclass(cls, PatternFusionPass) and op_types is None:
            types = []
        elif issubclass(cls, FusionBasePass) and not issubclass(cls, DecomposePass | PatternFusionPass):
            raise UnsupportedError(f"eqfuse does not support FusionBasePass.run, so give {cls.__name__} a pattern")
        else:
            raise TypeError(
                f"{cls.__name__} must be a PatternFusionPass under @register_fusion_pass, "
                "or a DecomposePass under @register_decompose_pass"
            )
        registry = CURRENT.get()
        registry.passes.append(Registration(cls, name, PassStage(stage), types, origin, next(_serials)))
        registry.modules |= running
        return cls

    return register
