"""Text files as people save them."""

import codecs
from pathlib import Path

from eqfuse.egraph.errors import InputError


def read_text(path: Path, what: str) -> str:
    """The text of the `what` at `path`, in UTF-8, UTF-16 or a Windows code page, with plain line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path} ({error.strerror}); check the path.") from None
    marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Keys and numbers are ASCII, so a wrong guess between the last two can garble only names and comments.
    for encoding in ("utf-16",) if marked else ("utf-8-sig", "gb18030", "latin-1"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"The {what} {path} is not text; save it as plain text in UTF-8.")
