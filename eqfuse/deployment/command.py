"""An atc or pyatc command line: reading it, and writing it back with some flags changed."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from eqfuse.egraph.errors import InputError, unknown_name

_PROGRAMS = ("atc", "atc.bin", "pyatc")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)  # ATC takes one dash as well as two
_ONNX = "5"
_EXAMPLES = {"model": "model.onnx", "soc_version": "Ascend310P3", "output": "model"}

# How each of ATC's precision modes is priced. One that allows half precision counts as using it everywhere.
_PRECISIONS = {
    "precision_mode": {
        "fp16": "force_fp16 allow_fp32_to_fp16 allow_fp32_to_bf16 allow_mix_precision allow_mix_precision_fp16 "
        "allow_mix_precision_bf16",
        "keep": "must_keep_origin_dtype force_fp32 cube_fp16in_fp32out",
    },
    "precision_mode_v2": {
        "fp16": "fp16 mixed_float16 mixed_bfloat16 mixed_hif8 cube_hif8",
        "keep": "origin cube_fp16in_fp32out",
    },
}


@dataclass(frozen=True)
class Command:
    program: str
    flags: Mapping[str, str | None]  # in the order given; None for one without a value

    def __str__(self) -> str:
        words = (
            f"--{name}" if value is None else f"--{name}={shlex.quote(value)}" for name, value in self.flags.items()
        )
        return " ".join([shlex.quote(self.program), *words])

    def __getitem__(self, name: str) -> str:
        """A flag's value. To ATC an empty one is the same as none."""
        return self.flags.get(name) or ""

    def replacing(self, **flags: object) -> "Command":
        return Command(self.program, {**self.flags, **{name: _text(value) for name, value in flags.items()}})

    def choice(self, name: str, known: Sequence[str], default: str) -> str:
        if (value := self[name] or default) not in known:
            raise unknown_name(f"--{name} value", value, known, f"give one of {', '.join(known)}")
        return value

    def precision(self) -> str:
        """The `--precision` that prices tensors as ATC will run them."""
        given = [name for name in _PRECISIONS if self[name]]
        if len(given) > 1:
            raise InputError("ATC takes --precision_mode or --precision_mode_v2, but not both; drop one of the two.")
        for name in given:
            priced = {mode: ours for ours, modes in _PRECISIONS[name].items() for mode in modes.split()}
            return priced[self.choice(name, list(priced), "")]
        return "fp16"

    def files(self) -> list[Path]:
        """The files that it reads, as far as one can tell without knowing every flag."""
        values = [self[name] for name in self.flags if name != "output"]
        return list(map(Path, filter(os.path.isfile, values)))  # `Path.is_file` fails on a value that is too long


def parse_command(line: str | Sequence[str], keywords: Mapping[str, object]) -> Command:
    """The command that `line` gives, as text or as words, with `keywords` as further flags."""
    words = [line] if isinstance(line, str) else list(line)
    if len(words) == 1 and (isinstance(line, str) or not words[0].startswith("-")):
        words = _split(words[0])
    program = words.pop(0) if words and Path(words[0]).name in _PROGRAMS else "atc"
    flags: dict[str, str | None] = {}
    while words:
        if (found := _FLAG.fullmatch(word := words.pop(0))) is None:
            raise InputError(
                f"Cannot read {word!r} in the atc command; write --flag=value, and quote a value with spaces."
            )
        name, value = found[1].replace("-", "_"), found[2]
        flags[name] = words.pop(0) if value is None and words and not _FLAG.fullmatch(words[0]) else value
    command = Command(program, flags).replacing(
        **{name: value for name, value in keywords.items() if value is not None}
    )
    for name, example in _EXAMPLES.items():
        if not command[name]:
            raise InputError(f"The atc command has no --{name}; add it, as in --{name}={example}.")
    if command["output"].endswith(os.sep):
        raise InputError(f"--output={command['output']} names only a folder; add the name of a file, without a suffix.")
    if command["framework"] not in ("", _ONNX):
        raise InputError(
            f"--framework={command['framework']} says that {command['model']} is not ONNX, which is all that eqfuse "
            f"reads; convert the model, and give --framework={_ONNX}."
        )
    return command.replacing(framework=_ONNX)


def _split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\\r?\n", "", line))
    except ValueError as error:
        raise InputError(f"Cannot read the atc command ({str(error).lower()}); check its quotes.") from None


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
