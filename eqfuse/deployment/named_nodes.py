"""The nodes that an atc command names, which must still be there when ATC looks for them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from eqfuse.deployment.command import Command
from eqfuse.egraph.errors import InputError, unknown_name

_BY_TYPE = "OpType::"
_GE_SUFFIX = re.compile(r"([23]D)?(V\d)?D?$")  # as in Conv2D, SoftmaxV2 and ReduceMeanD


@dataclass(frozen=True)
class NamedNodes:
    names: frozenset[str] = frozenset()  # of the nodes that no rule may touch
    outputs: Mapping[str, str] = field(default_factory=dict)  # each tensor that ATC will return, with its node's name
    notes: tuple[str, ...] = ()

    def expose(self, model: ir.Model) -> None:
        """Make outputs of the tensors that ATC will return, after the model's own."""
        for value in (value for node in model.graph for value in node.outputs):
            if value.name in self.outputs and not value.is_graph_output():
                value.type, value.shape = None, None  # annotations may be stale, and an output's are binding
                model.graph.outputs.append(value)

    def restore(self, model: ir.Model) -> None:
        """Where a conversion made several nodes of one, ATC must find the name on the one that gives the result."""
        nodes = {node.name: node for node in model.graph}
        for value in model.graph.outputs:
            maker, holder = value.producer(), nodes.get(self.outputs.get(value.name or ""))
            if maker is not None and holder is not None:
                maker.name, holder.name = holder.name, maker.name

    def are_in(self, model: ir.Model) -> bool:
        return not self.names - {node.name for node in model.graph.all_nodes()}


def named_nodes(model: ir.Model, command: Command) -> NamedNodes:
    """The model's nodes must all have names."""
    nodes = {node.name or "": node for node in model.graph.all_nodes()}
    outputs = dict(_out_node(model, entry.strip()) for entry in command["out_nodes"].split(";") if entry.strip())
    names, notes = set(outputs.values()), []
    for flag in ("keep_dtype", "customize_dtypes"):
        for line in _lines(flag, command[flag]):
            if line.startswith(_BY_TYPE):
                wanted = _GE_SUFFIX.sub("", line.removeprefix(_BY_TYPE).partition(":")[0].strip())
                names.update(name for name, node in nodes.items() if node.op_type == wanted)
            elif (name := re.split(r"\s*::\s*(?:In|Out)putDtype", line)[0]) in nodes:
                names.add(name)
            else:
                notes.append(str(unknown_name("node", name, nodes, f"check that line of {command[flag]}")))
    return NamedNodes(frozenset(names), outputs, tuple(notes))


def _out_node(model: ir.Model, entry: str) -> tuple[str, str]:
    """An entry is `node:index`, or the name of a tensor."""
    spellings: dict[str, tuple[str, str]] = {}
    for node in model.graph:
        for index, value in enumerate(node.outputs):
            if value.name:
                spellings.setdefault(value.name, (value.name, node.name or ""))
                spellings[f"{node.name}:{index}"] = value.name, node.name or ""
    if entry not in spellings:
        raise unknown_name(
            "output", entry, spellings, "give --out_nodes a node's name and an index, or a tensor's name"
        )
    return spellings[entry]


def _lines(flag: str, path: str) -> list[str]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig") if path else ""
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InputError(f"Cannot read {path} ({cause}); check the file that --{flag} names.") from None
    return [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
