"""Strict mypy on the source:  python tools/check_types.py [FILE_OR_FOLDER...]

Four of the five source folders are installed inside `eqfuse` but kept beside it. mypy knows nothing of
setuptools' `package-dir`, so `mypy -p eqfuse` would check one folder and report success. It runs here on a
temporary tree of links, laid out as installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def installed_layout(root: Path) -> dict[Path, Path]:
    """Where each source file is installed, by its place in the repository. Both paths are relative."""
    folders = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    return {
        file.relative_to(root): Path(*package.split("."), file.relative_to(root / folder))
        for package, folder in folders.items()
        for file in sorted((root / folder).rglob("*.py"))
    }


def link_tree(root: Path, tree: Path) -> dict[Path, Path]:
    """Fill `tree` with links to the source files, and return the layout."""
    layout = installed_layout(root)
    for source, installed in layout.items():
        (tree / installed).parent.mkdir(parents=True, exist_ok=True)
        (tree / installed).symlink_to(root / source)
    return layout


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
