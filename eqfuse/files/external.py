"""External data: which files a model may read its weights from, and which it needs."""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from eqfuse.egraph.errors import InputError
from eqfuse.files.formats import is_lfs_pointer
from eqfuse.files.tensors import FileTensor, WeightFile
from eqfuse.files.traversal import tensor_slots

# The key in a graph's `meta` of the data files that it was loaded with, whatever became of its tensors since.
DATA_FILES = "eqfuse.data_files"


@dataclass
class DataFolder:
    """The folder of a model's file, and the data files found in it so far."""

    source: str
    folder: Path
    model_file: Path | None = None
    files: dict[str, WeightFile] = field(default_factory=dict)

    def tensor(self, external: ir.ExternalTensor) -> FileTensor:
        location = os.fspath(external.location)
        if location not in self.files:
            self.files[location] = self._find(location)
        file, offset = self.files[location], external.offset or 0
        if offset + external.nbytes > file.status.st_size:
            raise InputError(
                f"{self.source} needs {offset + external.nbytes:,} bytes of external data from {location!r}, "
                f"which has only {file.status.st_size:,}; copy or download that file again."
            )
        return FileTensor(file, offset, external)

    def _find(self, location: str) -> WeightFile:
        path = self.folder / location
        subject = f"{self.source} keeps weights in {location!r}"
        if not self._may_read(location):
            raise InputError(
                f"{subject}, which leads outside the model's folder; save the model with its data beside it."
            )
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{subject}, which is not a file; put the model's external data there.")
            with path.open("rb") as file:
                if is_lfs_pointer(file.read(64)):
                    raise InputError(f"{subject}, which is only a Git LFS pointer; run `git lfs pull` to fetch it.")
        except FileNotFoundError:
            raise InputError(f"{subject}, which is missing; put that external data file beside the model.") from None
        except OSError as error:
            raise InputError(f"{subject}, which cannot be read ({error.strerror}); check that file.") from error
        return WeightFile(path, status)

    def _may_read(self, location: str) -> bool:
        """A model must not get other files of this machine copied into our output, by a path or by a link."""
        if "\0" in location or Path(location).is_absolute() or Path(os.path.normpath(location)).parts[:1] == ("..",):
            return False
        folder = _real(self.folder)
        homes = [folder]
        # In a Hugging Face cache, CACHE/REPO/snapshots/REVISION/FILE leads to CACHE/REPO/blobs or to CACHE/blobs.
        for repository in (parent.parent for parent in folder.parents if parent.name == "snapshots"):
            homes += [repository / "blobs", repository.parent / "blobs"]
        if self.model_file is not None:
            homes.append(_real(self.model_file).parent)
        target = _real(folder / location)
        return any(target.is_relative_to(home) for home in homes)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links before Python 3.13.


def data_files(model: ir.Model) -> set[Path]:
    """The external data files that `model` was loaded with, by us or by onnx-ir."""
    tensors = (slot.tensor for slot in tensor_slots(model))
    theirs = {Path(tensor.path).absolute() for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    return theirs | set(model.graph.meta.get(DATA_FILES, ()))
