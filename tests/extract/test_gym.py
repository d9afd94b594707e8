"""Reading and writing the JSON of extraction-gym."""

import json

import pytest

from eqfuse.egraph.errors import InputError
from eqfuse.extract.gym import dump, extract_file
from eqfuse.extract.problem import Choice, Problem


def node(eclass, cost, *children, **more):
    return {"op": "op", "eclass": eclass, "cost": cost, "children": list(children), **more}


def graph(roots=("r",), **nodes):
    return {"nodes": nodes, "root_eclasses": list(roots)}


@pytest.fixture
def solve(tmp_path):
    def write_and_solve(document, **options):
        path = tmp_path / "graph.json"
        path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
        return extract_file(path, **options)

    return write_and_solve


def test_a_child_stands_for_its_class_and_only_needed_classes_are_reported(solve):
    document = graph(
        top=node("r", 1, "dear", "dear"),
        dear=node("a", 9),
        cheap=node("a", 2, "folded"),
        loop=node("a", 0, "top"),
        hidden=node("a", 0, subsumed=True),
        folded=node("f", 0, "weight"),
        weight=node("w", 0),
        unused=node("u", 0),
    )
    assert solve(document, time_limit=60) == {
        "schema": 1,
        "cost": 3,
        "lower_bound": 3,
        "status": "optimal",
        "limits_hit": [],
        "choices": {"r": "top", "a": "cheap", "f": "folded", "w": "weight"},
    }


def test_cost_and_children_have_the_format_s_defaults(solve):
    assert solve(graph(only={"op": "x", "eclass": "r"}))["cost"] == 1


def test_a_kernel_with_two_stores_is_one_priced_node_and_two_projections(solve):
    choices = [Choice(5, (1, 2), (0,)), Choice(3, (1,), (0,)), Choice(3, (2,), (1,))]
    document = dump(Problem(choices, (1, 2), {0: (0,)}), ["both", "first", "second"], {0: "x", 2: "y"})
    assert [(n["op"], n["cost"], n["eclass"], n["children"]) for n in document["nodes"].values()][:4] == [
        ("x", 0, "c0", []),
        ("both", 5, "k0", ["given0"]),
        ("output 0", 0, "c1", ["k0"]),
        ("output 1", 0, "c2", ["k0"]),
    ]
    assert document["class_data"] == {"c0": {"type": "x"}, "c2": {"type": "y"}}
    assert solve(document)["choices"] == {"c1": "k0.0", "c2": "k0.1", "k0": "k0", "c0": "given0"}
    del document["eqfuse"]
    assert solve(document)["cost"] == 5


def test_only_the_extra_key_keeps_two_kernels_from_storing_one_class(solve):
    choices = [Choice(1, (0, 1), ()), Choice(1, (1, 2), ()), Choice(7, (2,), ())]
    document = dump(Problem(choices, (0, 2)), "abc", {})
    assert solve(document)["cost"] == 8
    del document["eqfuse"]
    assert solve(document)["cost"] == 2


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        (b"", "not valid JSON"),
        (b"\xff\x00\x80", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="nested"),
        ([], '"nodes"'),
        (graph(a=3), '"eclass"'),
        (graph(a=node(None, 1)), '"eclass"'),
        *((graph(a=node("r", cost)), "cost of node 'a'") for cost in (-1, "1", None, float("nan"), 10**400)),
        (graph(a=node("r", 1, "b")), "child 'b'"),
        (graph(a=node("r", 1, ["a"])), "children"),
        (graph((), a=node("r", 1)), "root_eclasses"),
        (graph(a=node("s", 1)), "root class 'r'"),
        (graph(a=node("r", 1)) | {"eqfuse": []}, '"kernels"'),
        (graph(a=node("r", 0, "b"), b=node("s", 0, "a")), "no acyclic solution"),
    ],
)
def test_a_bad_file_gets_one_sentence(solve, document, complaint):
    with pytest.raises(InputError, match=rf"^\S*graph\.json .*{complaint}.*; .*\.$"):
        solve(document)


def test_a_missing_file_and_a_bad_time_limit_are_input_errors(solve, tmp_path):
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        extract_file(tmp_path / "absent.json")
    with pytest.raises(InputError, match="time limit"):
        solve(graph(a=node("r", 1)), time_limit=-1)
