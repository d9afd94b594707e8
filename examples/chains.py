"""A fusion strategy of your own: follow each chain of operators for as long as the target allows.

eqfuse compare model.onnx --strategy examples/chains.py:Chains,tvm,optimal
"""

from eqfuse import Node, OperatorGraph, Target


class Chains:
    name = "chains"

    def groups(self, graph: OperatorGraph, target: Target) -> list[list[Node]]:
        chains: dict[Node, list[Node]] = {}  # by their last operators
        for node in graph.operators:
            chains[node] = [node]
            for producer in graph.producers(node):
                if graph.consumers(producer) == [node] and not graph.is_output(producer):
                    longer = [*chains[producer], node]
                    if target.price(graph.kernel(longer)):  # a refusal is false
                        chains[node] = longer
                        del chains[producer]
                        break
        return list(chains.values())
