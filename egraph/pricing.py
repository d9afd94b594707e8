"""A target with a memory: kernels that it cannot tell apart, as in repeated layers, are priced once."""

from collections.abc import Hashable

from eqfuse.egraph.kernels import Kernel, Price, Target
from eqfuse.egraph.terms import Node, Refusal, Value

_TINY = 8  # elements of a constant that a target may look at


class Pricer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._forms: dict[Hashable, int] = {}
        self._form_of: dict[Node, int] = {}
        self._growth: dict[Hashable, bool | Refusal] = {}
        self._prices: dict[Hashable, Price | Refusal] = {}

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def unit(self) -> str:
        return self.target.unit

    def may_grow(self, kernel: Kernel) -> bool | Refusal:
        signature = self._signature(kernel)
        if (answer := self._growth.get(signature)) is None:
            answer = self._growth[signature] = self.target.may_grow(kernel)
        return answer

    def price(self, kernel: Kernel) -> Price | Refusal:
        signature = self._signature(kernel)
        if (answer := self._prices.get(signature)) is None:
            answer = self._prices[signature] = self.target.price(kernel)
        return answer

    def _signature(self, kernel: Kernel) -> Hashable:
        known = self._form_of
        return kernel.wiring(), *[known[node] if node in known else self._form(node) for node in kernel.nodes]

    def _form(self, node: Node) -> int:
        form = (node.op.key, node.native, node.kind, *map(_value_form, (*node.inputs, *node.outputs)))
        number = self._form_of[node] = self._forms.setdefault(form, len(self._forms))
        return number


def _value_form(value: Value) -> Hashable:
    const = value.const
    return value.type, value.sizes, value.on_host, const and (const.key if const.size <= _TINY else const.stored)
