"""The one place that reads users' text files, whatever program saved them, and that replaces a file whole."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from testbed.core.errors import InputError
from testbed.core.limits import MAX_FILE_BYTES
from testbed.core.units import format_size

_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", *_WIDE)
# A terminal's escapes, and the Ctrl-Z with which DOS tools end a file, would make a short text look binary.
_AS_SPACES = bytes.maketrans(b"\x1b\x1a", b"  ")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COLOUR = re.compile(r"\x1b(?:\[[0-9;:?]*[A-Za-z]|\(B)")
_MAX_NEIGHBOURS = 2000


def read_text(path: Path) -> str:
    """Return a file's text, without a byte order mark or a terminal's colours, and with LF line ends."""
    with opened(path) as file:
        # A pipe has no size to ask for, so the read itself is bounded.
        data = file.read(MAX_FILE_BYTES + 1)
    return as_text(data, path)


def as_text(data: bytes, path: Path) -> str:
    """Do the same for the bytes that were read from a file."""
    import chardet  # here, so that the ranks and the guest do not load it

    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {format_size(MAX_FILE_BYTES)}. Is it the right file?")
    found = chardet.detect(data.translate(_AS_SPACES), include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES)
    if found["encoding"] is None:
        raise _not_text(path, "it holds binary data")
    try:
        text = data.decode(found["encoding"])
    except UnicodeDecodeError:
        raise _not_text(path, "it is binary, damaged or cut off") from None
    text = _COLOUR.sub("", text.strip("\ufeff\x1a")).replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise _not_text(path, f"line {line} holds the control character {control[0]!r}")
    return text


def write_whole(path: Path, data: bytes, partial: Path | None = None, *, durable: bool = False) -> None:
    """Write through a `partial` file, so that no reader sees half. If `durable`, not even after a loss of power."""
    partial = partial or path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def quote(text: str) -> str:
    """Quote a user's text for a message, and shorten it if it is long."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def nearest_file(path: Path) -> str | None:
    """Return the name in the same folder that a missing path was most likely meant to be."""
    try:
        names = {entry.name.lower(): entry.name for entry in islice(path.parent.iterdir(), _MAX_NEIGHBOURS)}
    except (OSError, ValueError):
        return None
    wanted = path.name.lower()
    extended = sorted(name for name in names if name.startswith(f"{wanted}."))
    nearest = extended or difflib.get_close_matches(wanted, names, n=1, cutoff=0.7)
    return names[nearest[0]] if nearest and names[nearest[0]] != path.name else None


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a user's file, and explain a failure to open or to read it."""
    try:
        with _open(path) as file:
            yield file
    except (FileNotFoundError, NotADirectoryError):
        nearest = nearest_file(path)
        advice = f"Did you mean {str(path.with_name(nearest))!r}?" if nearest else "Check the path."
        raise InputError(f"{path}: no such file. {advice}") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except PermissionError:
        raise InputError(f"{path}: permission denied. Make it readable, or give a copy.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except ValueError:
        raise InputError(f"{str(path)!r} is not a valid path.") from None


def _not_text(path: Path, why: str) -> InputError:
    return InputError(
        f"{path} is not a text file: {why}. Save a spreadsheet as CSV and a document as plain text in UTF-8, "
        "or unpack an archive."
    )


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
