"""Naming the files of a deployment, so that none takes the place of an input."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from eqfuse.files import write_text
from eqfuse.files.atomic import is_stream

SWITCH_SUFFIX = ".fusion_switch.cfg"


def free_path(stem: str, suffix: str, inputs: Iterable[Path]) -> Path:
    """`stem` and `suffix`, with a mark between them if that file is one of the inputs."""
    existing = [path for path in inputs if path.exists()]
    marks = itertools.chain(["", "_eqfuse"], (f"_eqfuse{number}" for number in itertools.count(2)))
    paths = (Path(stem + mark + suffix) for mark in marks)
    return next(path for path in paths if not (path.exists() and any(map(path.samefile, existing))))


@dataclass(frozen=True)
class SwitchFile:
    text: str
    inputs: tuple[Path, ...]

    def path_beside(self, model: str | os.PathLike[str]) -> Path | None:
        """None if the model goes to a pipe or a device, which has nothing beside it."""
        model = Path(model)
        return None if is_stream(model) else free_path(str(model.with_suffix("")), SWITCH_SUFFIX, self.inputs)

    def write_beside(self, model: str | os.PathLike[str]) -> None:
        if (path := self.path_beside(model)) is not None:
            write_text(path, self.text)
