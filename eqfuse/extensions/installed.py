"""The entry points of installed packages."""

import sys
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path


def installed_points(group: str) -> tuple[EntryPoint, ...]:
    """Sorted by name. Reading every package's metadata takes longer than a small search, so it is not repeated."""
    return _read(group, tuple((folder, _last_change(folder)) for folder in sys.path))


@lru_cache(maxsize=8)
def _read(group: str, _state_of_path: object) -> tuple[EntryPoint, ...]:
    return tuple(sorted(entry_points(group=group), key=lambda point: point.name))


def _last_change(folder: str) -> int | None:
    """Installing or removing a package changes its folder."""
    try:
        return Path(folder).stat().st_mtime_ns
    except OSError:
        return None
