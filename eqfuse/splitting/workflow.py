"""`eqfuse split`: from names to three models, and their files."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from eqfuse.egraph.errors import InputError
from eqfuse.extensions.dataflow import between, nodes_named, tensors_named, values_of
from eqfuse.files import check_writable, load_model, save_model, to_proto
from eqfuse.preparing.inlining import name_nodes
from eqfuse.settings import FilePath, ModelSource, listed
from eqfuse.splitting.boundary import boundary_types
from eqfuse.splitting.levels import Level, levels_of

FILES = ("level0.onnx", "level1.onnx", "level2.onnx")


class Split:
    """Three models to run in turn, each fed by name from the original's inputs and the earlier ones' outputs."""

    def __init__(self, levels: Sequence[ir.Model], original: ir.Model, path: Path | None) -> None:
        self._levels, self._original, self._path = levels, original, path

    @cached_property
    def models(self) -> tuple[onnx.ModelProto, ...]:
        """Levels 0, 1 and 2, with their weights inside."""
        return tuple(map(to_proto, self._levels))

    def save(self, folder: FilePath) -> list[Path]:
        """Write `level0.onnx` to `level2.onnx` into `folder`, which is made if need be."""
        return save_levels(dict(zip(FILES, self._levels, strict=True)), folder, self._original, self._path)

    def __str__(self) -> str:
        def names(values: Sequence[ir.Value]) -> str:
            return ", ".join(value.name or "" for value in values if not value.is_initializer()) or "nothing"

        return "\n".join(
            f"{file}: {len(graph)} node{'s' * (len(graph) != 1)}, from {names(graph.inputs)} to {names(graph.outputs)}"
            for file, graph in zip(FILES, (level.graph for level in self._levels), strict=True)
        )


def split(
    model: ModelSource,
    *,
    from_: Collection[str] | None = None,
    to: Collection[str] | None = None,
    nodes: Collection[str] | None = None,
    output: FilePath | None = None,
) -> Split:
    """Cut a model around `nodes`, or around the nodes between the tensors `from_` and `to`."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    loaded = load_model(model)
    name_nodes(loaded)
    tensors, known = {value.name for value in values_of(loaded.graph)}, {node.name for node in loaded.graph}
    levels = cut(loaded, _names(from_, tensors), _names(to, tensors), _names(nodes, known), str(path or "the model"))
    result = Split(levels, loaded, path)
    if output is not None:
        result.save(output)
    return result


def cut(model: ir.Model, from_: Sequence[str], to: Sequence[str], nodes: Sequence[str], source: str) -> list[ir.Model]:
    """The three levels of a model whose nodes have names. They share its weights."""
    if bool(from_) != bool(to) or bool(from_) == bool(nodes):
        raise InputError(f"Cannot tell where to split {source}; give either --from and --to, or --nodes.")
    graph = model.graph
    starts, ends = tensors_named(graph, from_, source), tensors_named(graph, to, source)
    chosen = nodes_named(graph, nodes, source) or between(graph, starts, ends, source)
    levels = levels_of(model, chosen, starts, ends, source)
    crossing = (value for level in levels[:2] for value in level.outputs if value.producer() is not None)
    types = boundary_types(model, [value.name or "" for value in crossing], source)
    return [_model_of(level, f"{graph.name}_level{number}", model, types) for number, level in enumerate(levels)]


def save_levels(levels: Mapping[str, ir.Model], folder: FilePath, original: ir.Model, path: Path | None) -> list[Path]:
    """Write each model under its file name, or none if one cannot be. The original, read from `path`, is kept."""
    files = [Path(folder, name) for name in levels]
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder} ({error.strerror}); choose another.") from error
    for file in files:
        check_writable(file)
        if path is not None and path.exists() and file.exists() and file.samefile(path):
            raise InputError(f"{file} is the model that is being split; choose another folder.")
    for file, level in zip(files, levels.values(), strict=True):
        save_model(level, file, protect=[original])
    return files


def _names(given: Collection[str] | None, known: Collection[str | None]) -> list[str]:
    """Commas separate names, unless the model has the whole as one."""
    entries = [given] if isinstance(given, str) else given or []
    return [name for entry in entries for name in ([entry] if entry and entry in known else listed(entry))]


def _model_of(level: Level, name: str, original: ir.Model, types: Mapping[str, ir.Value]) -> ir.Model:
    graph = ir.GraphView(
        level.inputs,
        level.outputs,
        nodes=level.nodes,
        initializers=level.weights,
        opset_imports=dict(original.opset_imports),
        name=name,
    ).clone()
    for value in (*graph.inputs, *graph.outputs):
        if (typed := types.get(value.name or "")) is not None:
            value.type, value.shape = typed.type, typed.shape
    model = ir.Model(
        graph,
        ir_version=original.ir_version,
        producer_name=original.producer_name,
        producer_version=original.producer_version,
        domain=original.domain,
        model_version=original.model_version,
        doc_string=original.doc_string,
        functions=list(original.functions.values()),
        metadata_props=dict(original.metadata_props),
    )
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    return model
