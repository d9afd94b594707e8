"""The source laid out as installed, for checkers that know nothing of setuptools' `package-dir`.

Four of the five source folders are installed inside `eqfuse` but kept beside it. Run from the root, mypy and
import-linter would look at one folder and report success.
"""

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
