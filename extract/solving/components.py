"""Strongly connected components, without recursion."""

from collections.abc import Iterable, Iterator, Mapping, Sequence


def components(
    starts: Iterable[int], successors: Sequence[Iterable[int]] | Mapping[int, Iterable[int]]
) -> Iterator[list[int]]:
    """Tarjan's components of the nodes that `starts` reach, each after all those that it leads to."""
    finished = 1 << 60  # Higher than any place on the stack, so a finished node lowers no other.
    lowest: dict[int, int] = {}
    stack: list[int] = []
    for start in starts:
        if start in lowest:
            continue
        lowest[start] = 0
        stack.append(start)
        path = [(start, 0, iter(successors[start]))]
        while path:
            node, place, remaining = path[-1]
            for successor in remaining:
                if successor not in lowest:
                    lowest[successor] = len(stack)
                    path.append((successor, len(stack), iter(successors[successor])))
                    stack.append(successor)
                    break
                if lowest[successor] < lowest[node]:
                    lowest[node] = lowest[successor]
            else:
                path.pop()
                if lowest[node] == place:
                    members = stack[place:]
                    del stack[place:]
                    for member in members:
                        lowest[member] = finished
                    yield members
                else:
                    parent = path[-1][0]
                    lowest[parent] = min(lowest[parent], lowest[node])
