"""The way through: load, lift, search, emit, verify, write."""

import json
import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from eqfuse import shapes
from eqfuse.backends.emit import Emitted, emit
from eqfuse.backends.targets import resolve_target
from eqfuse.blame import rules_responsible
from eqfuse.defaults import EMIT_MODES, STRATEGIES, TARGET, TIME_LIMIT
from eqfuse.egraph.constants import Array
from eqfuse.egraph.errors import InputError, VerificationError, unknown_name
from eqfuse.egraph.kernels import Target
from eqfuse.egraph.lifting import lift
from eqfuse.egraph.pricing import Pricer
from eqfuse.files import check_writable, load_model, write_text
from eqfuse.inlining import inline_functions, name_nodes
from eqfuse.report import build_report, dump_egraph
from eqfuse.result import Result
from eqfuse.rewrites import library
from eqfuse.search import Clock, Outcome, search_all
from eqfuse.verification import Verdict, compare

FilePath: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = FilePath | onnx.ModelProto | ir.Model
Feed: TypeAlias = Mapping[str, Array] | FilePath
InputShapes: TypeAlias = str | Mapping[str, Sequence[int]]


def optimize(
    model: ModelSource,
    *,
    output: FilePath | None = None,
    target: FilePath | Target = TARGET,
    strategy: str = "optimal",
    emit: str = "functions",
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    inputs: Feed | None = None,
    verify: bool = True,
    time_limit: float = TIME_LIMIT,
    enable: Collection[str] = (),
    disable: Collection[str] = (),
    rewrites: bool = True,
    precision: str = "fp16",
    opset: int | None = None,
    report: FilePath | None = None,
    dump_egraph: FilePath | None = None,
) -> Result:
    """Find the cheapest fused form of `model` on `target`. The keywords are the flags of `eqfuse optimize`.

    `model` is left unchanged. Raises `InputError` on bad input, and `VerificationError` if the result computes
    something else than the original; nothing is written in either case.
    """
    strategy, emit = _choice("strategy", strategy, STRATEGIES), _choice("emit mode", emit, EMIT_MODES)
    if not time_limit >= 0:
        raise InputError(f"The time limit cannot be {time_limit}; give a number of seconds, or inf.")
    rules = library.select(_listed(enable), _listed(disable), rewrites=rewrites) if strategy != "none" else set()
    pricer = Pricer(resolve_target(target, precision=precision))
    _check_destinations(model, output, report, dump_egraph)
    fixed = _input_shapes(input_shape)

    clock = Clock()
    with clock.phase("load"):
        original = load_model(model)
        shapes.fix_input_shapes(original, fixed)
        working = _prepared(original, opset)
        sizes = shapes.priced_sizes(working, dim or {})
    clock.deadline = time.monotonic() + time_limit if math.isfinite(time_limit) else None
    with clock.phase("lift"):
        program = lift(working, sizes, rules)
        if fixed:
            shapes.state_output_sizes(program)
    outcomes = search_all(program, pricer, rules, strategy, clock)
    with clock.phase("emit"):
        emitted = _emit(working, outcomes, emit)
    verdict = Verdict("unverified", "Verification was switched off.")
    if verify:
        with clock.phase("verify"):
            verdict = _verify(original, working, outcomes, emitted, inputs, sizes)
    findings = build_report(
        outcomes, emitted, verdict, target=pricer, strategy=strategy, sizes=sizes, seconds=clock.seconds
    )
    result = Result(outcomes[0].plan, findings, emitted.model, original)
    if output is not None:
        with clock.phase("save"):
            result.save(output)
        findings["seconds"]["save"] = round(clock.seconds["save"], 4)
    _write_findings(findings, outcomes[0], report, dump_egraph)
    return result


def verify(
    original: ModelSource, candidate: ModelSource, *, inputs: Feed | None = None, input_shape: InputShapes | None = None
) -> Verdict:
    """Run two models in onnxruntime on the same inputs, and say whether they agree."""
    reference = load_model(original)
    shapes.fix_input_shapes(reference, _input_shapes(input_shape))
    return compare(reference, load_model(candidate), inputs=inputs)


def _choice(what: str, name: str, known: Sequence[str]) -> str:
    if name.lower() not in known:
        raise unknown_name(what, name, known, f"choose one of {', '.join(known)}")
    return name.lower()


def _listed(names: Collection[str]) -> list[str]:
    entries = [names] if isinstance(names, str) else names
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def _input_shapes(given: InputShapes | None) -> Mapping[str, Sequence[int]]:
    return shapes.parse_input_shapes(given) if isinstance(given, str) else given or {}


def _check_destinations(model: ModelSource, output: FilePath | None, *reports: FilePath | None) -> None:
    """Refuse before any work what could not be written, or would overwrite another of the run's files."""
    taken = [Path(path).resolve() for path in (model, output) if isinstance(path, str | os.PathLike)]
    if output is not None:
        check_writable(output)
    for path in (Path(path) for path in reports if path is not None):
        check_writable(path)
        if path.resolve() in taken and not path.is_char_device():
            raise InputError(f"{path} would overwrite another file of this run; give it a name of its own.")
        taken.append(path.resolve())


def _prepared(original: ir.Model, opset: int | None) -> ir.Model:
    """The model to lift. The original stays as it is wherever that matters to verification."""
    working = load_model(original) if original.functions or opset is not None else original
    inline_functions(working)
    if opset is not None:
        from eqfuse.upgrading import upgrade

        working = upgrade(working, opset)
    name_nodes(working)
    return working


def _emit(working: ir.Model, outcomes: Sequence[Outcome], mode: str) -> Emitted:
    plans = {outcome.program: outcome.plan for outcome in outcomes}
    return emit(working, outcomes[0].program, plans, as_functions=mode == "functions")


def _verify(
    original: ir.Model,
    working: ir.Model,
    outcomes: Sequence[Outcome],
    emitted: Emitted,
    inputs: Feed | None,
    sizes: Mapping[str, int],
) -> Verdict:
    verdict = compare(original, emitted.model, inputs=inputs, dims=sizes)
    used = {name for outcome in outcomes for name in outcome.rules_used()}
    if verdict.status != "mismatch" or any(not rule.exact and rule.name in used for rule in library.ALL):
        return verdict
    if emitted.model.functions:  # they hide the tensors that tell where the difference begins
        flat = _emit(working, outcomes, "flat")
        if (closer := compare(original, flat.model, inputs=inputs, dims=sizes)).status == "mismatch":
            verdict, emitted = closer, flat
    suspects = rules_responsible(verdict.tensor, outcomes, emitted)
    remedy = f"the rule responsible is {' or '.join(suspects)}, so try --disable {','.join(suspects)}"
    raise VerificationError(
        f"The optimized model differs from the original, so nothing was written: {verdict.reason.rstrip('.')}; "
        f"{remedy if suspects else 'no rewrite is involved, so try --emit flat or --strategy none'}."
    )


def _write_findings(findings: Mapping[str, Any], main: Outcome, report: FilePath | None, dump: FilePath | None) -> None:
    if report is not None:
        write_text(report, json.dumps(findings, indent=2) + "\n")
    if dump is not None:
        write_text(dump, json.dumps(dump_egraph(main)) + "\n")
