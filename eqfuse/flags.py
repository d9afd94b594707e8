"""The command line's flags for `SearchOptions`, declared once for all the commands that search."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from eqfuse import defaults

TimeLimit = Annotated[float, Option(metavar="SECONDS", help="Then take the best plan yet.")]
InputShape = Annotated[str | None, Option(metavar="SHAPES", help='Fix input shapes, as in "x:1,3,224,224;y:1,128".')]
Passes = Annotated[list[str] | None, Option(metavar="PATH", help="Load your own rules from a .py file or a folder.")]


def _search_options(
    *,
    input_shape: InputShape = None,
    dim: Annotated[list[str] | None, Option(metavar="NAME=SIZE", help="Price a dynamic dimension at a size.")] = None,
    time_limit: TimeLimit = defaults.TIME_LIMIT,
    enable: Annotated[list[str] | None, Option(metavar="RULE", help="Switch on a rule or a family.")] = None,
    disable: Annotated[list[str] | None, Option(metavar="RULE", help="Switch off a rule or a family.")] = None,
    fusion_switch_file: Annotated[
        str | None, Option(metavar="FILE", help="Switch ATC's passes by its switch file, or by preset:accuracy.")
    ] = None,
    force: Annotated[list[str] | None, Option(metavar="RULE", help="Apply a rule whatever it costs.")] = None,
    passes: Passes = None,
    rewrites: Annotated[bool, Option(help="Rewrite the graph as well as fusing it.")] = True,
    precision: Annotated[str, Option(help="fp16 prices fp32 as ATC runs it; keep, as it is written.")] = "fp16",
    opset: Annotated[int | None, Option(metavar="N", help="Upgrade the model to this opset first.")] = None,
) -> None:
    """Only its signature is used."""


def searching(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the search flags. It receives those that are set as `**options`."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        from eqfuse.preparing.shapes import parse_dims

        arguments["dim"] = parse_dims(arguments["dim"] or [])
        command(**{name: value for name, value in arguments.items() if value is not None or name not in shared})

    shared = inspect.signature(_search_options).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    with_flags.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in (*own, *shared.values())}
    return with_flags
