"""Finding users' rules: in `--passes`, in ASCEND_GE_PY_PASS_PATH, and behind installed packages' entry points."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from eqfuse.egraph.errors import InputError
from eqfuse.egraph.rules import PatternRule
from eqfuse.extensions.installed import installed_points
from eqfuse.extensions.user_files import load_file, reporting
from eqfuse.extensions.user_rules import admit

PATH_VARIABLE = "ASCEND_GE_PY_PASS_PATH"
ENTRY_POINTS = "eqfuse.rules"

Pass: TypeAlias = str | os.PathLike[str] | PatternRule
Passes: TypeAlias = Pass | Sequence[Pass] | None


def _ge_passes() -> AbstractContextManager[Sequence[PatternRule]]:
    from eqfuse.ge.namespace import collecting

    return collecting()


ADAPTERS: list[Callable[[], AbstractContextManager[Sequence[PatternRule]]]] = [_ge_passes]
"""Other interfaces for writing rules. Each is entered while a file runs, and collects the rules that it registers."""


class NotLoadedError(InputError):
    """A path that leads to no Python file."""


@dataclass(frozen=True)
class Source:
    """Where rules came from."""

    name: str
    rules: tuple[PatternRule, ...]
    module: ModuleType | None = None
    installed: bool = False  # behind an entry point, and so not asked for in this run


def load_passes(passes: Passes = None) -> list[Source]:
    """Run every file once, and give its rules."""
    given = [passes] if isinstance(passes, str | os.PathLike | PatternRule) else list(passes or ())
    paths = [entry for entry in given if not isinstance(entry, PatternRule)]
    files = [file for entry in paths for file in _files(entry, "--passes")]
    files += _files(os.environ.get(PATH_VARIABLE, ""), PATH_VARIABLE)
    sources = [*map(_from_file, {file.resolve(): file for file in files}.values()), *_installed()]
    sources += [Source(rule.name, (admit(rule),)) for rule in given if isinstance(rule, PatternRule)]
    origins: dict[str, str | None] = {}
    for rule in rules_of(sources):
        if rule.name in origins:
            places = f"{origins[rule.name]} and {rule.origin}"
            raise InputError(f"{places} both define a rule named {rule.name!r}; rename one of them.")
        origins[rule.name] = rule.origin
    return sources


def rules_of(sources: Iterable[Source]) -> list[PatternRule]:
    """A rule that one file imports from another counts once."""
    rules: dict[tuple[str, str | None], PatternRule] = {}
    for rule in (rule for source in sources for rule in source.rules):
        rules.setdefault((rule.name, rule.origin), rule)
    return list(rules.values())


def _files(entry: object, setting: str) -> Iterator[Path]:
    if not isinstance(entry, str | os.PathLike):
        raise InputError(f"{entry!r} is neither a path nor a rule; pass a .py file, a folder or a decorated function.")
    for path in (Path(part.strip()).expanduser() for part in os.fspath(entry).split(os.pathsep) if part.strip()):
        if path.is_dir():
            inside = [*path.glob("*.py"), *path.glob("*/__init__.py")]
            found = sorted(file for file in inside if not file.relative_to(path).parts[0].startswith(("_", ".")))
            if not found:
                raise NotLoadedError(f"{path} was not loaded, as the folder has no .py file; correct {setting}.")
            yield from found
        elif not path.exists():
            raise NotLoadedError(f"{path} was not loaded, as it does not exist; correct {setting}.")
        elif path.suffix != ".py":
            raise NotLoadedError(f"{path} was not loaded, as its name does not end in .py; correct {setting}.")
        else:
            yield path


def _from_file(path: Path) -> Source:
    with ExitStack() as stack:
        registered = [stack.enter_context(adapter()) for adapter in ADAPTERS]
        module = load_file(path)
    family = path.parent.name if path.name == "__init__.py" else path.stem
    rules = [*_defined_in(module), *(rule for rules in registered for rule in rules)]
    return Source(str(path), tuple(admit(rule, family) for rule in rules), module)


def _installed() -> Iterator[Source]:
    for point in installed_points(ENTRY_POINTS):
        with ExitStack() as stack, reporting(f"the entry point {point.name} = {point.value}"):
            registered = [stack.enter_context(adapter()) for adapter in ADAPTERS]
            found = point.load()
        rules = _defined_in(found) if isinstance(found, ModuleType) else _rules_in([found])
        rules += [rule for more in registered for rule in more]
        module = found if isinstance(found, ModuleType) else None
        yield Source(point.value, tuple(admit(rule, point.name) for rule in rules), module, installed=True)


def _defined_in(module: ModuleType) -> list[PatternRule]:
    return _rules_in(value for name, value in vars(module).items() if not name.startswith("__"))


def _rules_in(values: Iterable[object]) -> list[PatternRule]:
    """The rules among these values, and in those that are lists: a loop can make rules too."""
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in items if isinstance(item, PatternRule)]
