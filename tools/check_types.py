"""Strict mypy on the source, laid out as installed:  python tools/check_types.py [FILE_OR_FOLDER...]"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from layout import ROOT, link_tree


def is_within(file: Path, filters: list[Path]) -> bool:
    return not filters or any(file.is_relative_to(path) for path in filters)


def check_types(root: Path, filters: list[Path]) -> int:
    """Check the files within `filters` (absolute paths; none means all), and return mypy's exit status."""
    with tempfile.TemporaryDirectory() as tree:
        layout = link_tree(root, Path(tree))
        chosen = {source: installed for source, installed in layout.items() if is_within(root / source, filters)}
        if not chosen:
            print("None of these paths holds a source file; tests, tools and benchmarks are not type-checked.")
            return 2
        mypy = [sys.executable, "-m", "mypy", "--config-file", str(root / "pyproject.toml")]
        mypy += ["--cache-dir", os.environ.get("MYPY_CACHE_DIR", str(root / ".mypy_cache"))]
        mypy += ["--follow-imports", "silent" if filters else "normal"]
        run = subprocess.run([*mypy, *map(str, chosen.values())], cwd=tree, stdout=subprocess.PIPE, text=True)

    sources = {str(installed): str(source) for source, installed in layout.items()}
    for line in run.stdout.splitlines():
        file, colon, message = line.partition(":")
        print(sources.get(file, file) + colon + message)
    return run.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description="Run strict mypy on the source, laid out as installed.")
    parser.add_argument("paths", nargs="*", type=Path, help="report only on these files and folders")
    return check_types(ROOT, [path.resolve() for path in parser.parse_args().paths])


if __name__ == "__main__":
    sys.exit(main())
