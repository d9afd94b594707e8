"""The target itself: which kernels it accepts, and where each price comes from."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property

from onnx_ir import DataType

from eqfuse.backends.measured.cache import Cache, default_path
from eqfuse.backends.measured.estimates import Estimates, traffic
from eqfuse.backends.measured.fusions import FUSIONS
from eqfuse.backends.measured.probe import Probe, probe_of
from eqfuse.backends.measured.profiling import Measurement, measure
from eqfuse.egraph.building import build, placeholder
from eqfuse.egraph.kernels import Kernel, Price
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.terms import Refusal

DISPATCH = 1.0  # microseconds that any node is taken to cost, a view or arithmetic on shapes too
_BAR = 24  # characters
_NO_FUSION = Refusal("onnxruntime has no fusion of these operators")


def _reads_floats(kernel: Kernel) -> bool:
    """Whether the layer between the quantisers takes a computed operand from outside."""
    layer = next(node for node in kernel.nodes if node.name != "DequantizeLinear")
    return any(value in kernel.inputs and value.const is None for value in layer.operands)


class OnnxRuntime:
    """Prices are microseconds on one thread. After `budget` seconds of timing, the rest are estimated."""

    name = "onnxruntime"
    unit = "us"

    def __init__(self, budget: float = math.inf, timer: Callable[[Probe], Measurement | None] | None = None) -> None:
        self.budget = budget
        self.seconds = 0.0  # spent on timing
        self.counts: Counter[str] = Counter()  # distinct kernels: timed, cached, untimeable and over_budget
        self._timer = timer or measure
        self._estimates = Estimates()
        self._skipped: set[str] = set()
        self._seen: dict[str, Measurement | None] = {}

    @property
    def warnings(self) -> tuple[str, ...]:
        notes = []
        if failure := self._cache.failure:
            notes.append(
                f"Kernel times cannot be saved in {self._cache.path.parent} ({failure.strerror}), so every run "
                "measures them again; name a writable folder in $EQFUSE_CACHE_DIR."
            )
        if self.counts["over_budget"]:
            remedy = "raise --time-limit" if failure else "run again to time more of them, or raise --time-limit"
            notes.append(f"The {self.budget:g} s for timing kernels ran out, so the rest were estimated; {remedy}.")
        return tuple(notes)

    def may_grow(self, kernel: Kernel) -> bool | Refusal:
        ops = kernel.ops
        return len(ops) == 1 or any(fusion.has_room_for(ops) for fusion in FUSIONS.values()) or _NO_FUSION

    def price(self, kernel: Kernel) -> Price | Refusal:
        ops, last = kernel.ops, kernel.nodes[-1]
        if len(ops) == 1 and last.kind in (Kind.CONSTANT, Kind.HOST, Kind.VIEW):
            return Price(DISPATCH * (last.kind is not Kind.CONSTANT))  # onnxruntime folds constants as it loads
        if len(ops) > 1 and not any(fusion.is_complete(ops) for fusion in FUSIONS.values()):
            return _NO_FUSION
        if len(ops) > 1 and last.name == "QuantizeLinear" and _reads_floats(kernel):
            return Refusal("onnxruntime fuses a quantised layer only with the DequantizeLinear of each operand")
        if len(ops) > 1 and kernel.stores != last.outputs[:1]:
            return Refusal("onnxruntime's fused kernels give one result")
        if not last.native and last.kind is Kind.CUBE:
            return Refusal(f"the model's opset has no {last.name}, and onnxruntime does not fuse its definition")
        must_fuse = len(ops) > 1 or not last.native
        probe = probe_of(kernel)
        if probe is None:
            self.counts["untimeable"] += 1
            return self._estimate(kernel, must_fuse=must_fuse, failed=True)
        if (measured := self._measurement(probe)) is None:
            return self._estimate(kernel, must_fuse=must_fuse, failed=probe.key not in self._skipped)
        if must_fuse and len(measured.runs_as) != 1:
            return Refusal(f"onnxruntime runs this as {' and '.join(measured.runs_as) or 'nothing'}")
        cost = DISPATCH + max(measured.microseconds - self._overhead * len(measured.runs_as), 0)
        self._estimates.learn(kernel, cost)
        return Price(cost, traffic(kernel), details={"timing": "measured", "runs_as": list(measured.runs_as)})

    def _estimate(self, kernel: Kernel, *, must_fuse: bool, failed: bool) -> Price | Refusal:
        if must_fuse and (failed or not self._estimates.has_seen(kernel)):
            return Refusal("onnxruntime was not seen to fuse these operators")
        return Price(self._estimates.of(kernel), traffic(kernel), details={"timing": "estimated"})

    @cached_property
    def _cache(self) -> Cache:
        return Cache(default_path())

    @cached_property
    def _overhead(self) -> float:
        """What the profiler reports for a node that does next to nothing."""
        node = build("Neg", placeholder(DataType.FLOAT, [1]))
        probe = probe_of(Kernel.of([node], node.outputs))
        assert probe is not None
        measured = self._cache.get(probe.key) or self._time(probe)
        return measured.microseconds if measured else 0.0

    def _measurement(self, probe: Probe) -> Measurement | None:
        if probe.key in self._seen or probe.key in self._skipped:
            return self._seen.get(probe.key)
        if (measured := self._cache.get(probe.key)) is not None:
            self.counts["cached"] += 1
        elif self.seconds + self._estimates.of(probe.kernel) / 1e5 >= self.budget:  # it takes about ten runs
            self._skipped.add(probe.key)
            self.counts["over_budget"] = len(self._skipped)
            return None
        else:
            measured = self._time(probe)
            self.counts["timed" if measured else "untimeable"] += 1
            self._show_progress()
        self._seen[probe.key] = measured
        return measured

    def _time(self, probe: Probe) -> Measurement | None:
        start = time.monotonic()
        measured = self._timer(probe)
        self.seconds += time.monotonic() - start
        return measured and self._cache.put(probe.key, measured)

    def _show_progress(self) -> None:
        """How many kernels there will be is not known, so the bar shows the budget."""
        text = f"timing kernels: {self.counts['timed']}"
        if math.isfinite(self.budget):
            bar = ("█" * min(round(_BAR * self.seconds / self.budget), _BAR)).ljust(_BAR, "░")
            text += f" {bar} {self.seconds:.0f} of {self.budget:g} s"
        logging.getLogger("eqfuse.progress").info(text)
