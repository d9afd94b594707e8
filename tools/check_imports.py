"""import-linter on the source, laid out as installed. The contracts are in pyproject.toml."""

import subprocess
import sys
import tempfile
from pathlib import Path

from layout import ROOT, link_tree

# With -c the working directory comes first on the path, so the tree is found before any installed eqfuse.
LINT_IMPORTS = [sys.executable, "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()"]


def check_imports(root: Path) -> int:
    with tempfile.TemporaryDirectory() as tree:
        link_tree(root, Path(tree))
        return subprocess.run([*LINT_IMPORTS, "--no-cache", "--no-logo", root / "pyproject.toml"], cwd=tree).returncode


if __name__ == "__main__":
    sys.exit(check_imports(ROOT))
