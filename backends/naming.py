"""Names for an emitted model: the original's where a value or node survives, and new ones that clash with none."""

from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, original: Iterable[str | None] = ()) -> None:
        self._original = {name for name in original if name}
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def reserve(self, name: str) -> str:
        self._taken.add(name)
        return name

    def claim(self, wanted: Iterable[str | None], stem: str) -> str:
        """The first of the `wanted` names that is still free, or else a new one made from `stem`."""
        name = next((name for name in wanted if name and name not in self._taken), None)
        while name is None:
            self._counts[stem] += 1
            numbered = f"{stem}_{self._counts[stem]}"
            name = None if numbered in self._taken or numbered in self._original else numbered
        return self.reserve(name)
