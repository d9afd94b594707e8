"""Reading and writing model files. Weights stay on disk, and a file is written whole or not at all."""

from eqfuse.files.atomic import check_writable, write_text
from eqfuse.files.reading import load_model
from eqfuse.files.writing import save_model, to_proto

__all__ = ["check_writable", "load_model", "save_model", "to_proto", "write_text"]
