"""The one place that reads users' text files, whatever program saved them."""

import codecs
import difflib
import re
from itertools import islice
from pathlib import Path

from testbed.core.errors import InputError
from testbed.core.limits import MAX_FILE_BYTES
from testbed.core.units import format_size

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BINARY_FORMATS = {
    b"PK\x03\x04": "a spreadsheet (xlsx, ods) or zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel or other Office file. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it with gunzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it with unxz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it with unzstd",
    b"%PDF-": "a PDF document. Give a plain text file",
    b"{\\rtf": "a rich text document. Save it as plain text",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COLOUR = re.compile(r"\x1b(?:\[[0-9;:?]*[A-Za-z]|\(B)")
_MAX_NEIGHBOURS = 2000


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark or a terminal's colours, and with LF line ends."""
    data = _read_bytes(path)
    for magic, advice in _BINARY_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {advice}.")
    # DOS tools end a file with Ctrl-Z.
    text = _decode(data, path).lstrip("\ufeff").removesuffix("\x1a")
    text = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(
            f"{path} is not a text file: line {line} holds the control character {control[0]!r}. "
            "Save it as plain text in UTF-8."
        )
    return text


def nearest_file(path: Path) -> str | None:
    """The name in the same folder that a missing path was most likely meant to be."""
    try:
        names = {entry.name.lower(): entry.name for entry in islice(path.parent.iterdir(), _MAX_NEIGHBOURS)}
    except (OSError, ValueError):
        return None
    wanted = path.name.lower()
    extended = sorted(name for name in names if name.startswith(f"{wanted}."))
    nearest = extended or difflib.get_close_matches(wanted, names, n=1, cutoff=0.7)
    return names[nearest[0]] if nearest and names[nearest[0]] != path.name else None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for, so the read itself is bounded.
            data = file.read(MAX_FILE_BYTES + 1)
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
    except ValueError:
        raise InputError(f"{str(path)!r} is not a valid path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {format_size(MAX_FILE_BYTES)}. Is it the right file?")
    return data


def _decode(data: bytes, path: Path) -> str:
    marked = next((encoding for mark, encoding in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    declared = marked or _wide_encoding(data)
    for encoding in (declared,) if declared else ("utf-8", "cp1252"):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    if marked:
        raise InputError(
            f"{path} starts as {marked.upper()} text, but is damaged or cut off. Save it again in UTF-8."
        )
    raise InputError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it in UTF-8.")


def _wide_encoding(data: bytes) -> str | None:
    """Tell unmarked UTF-16 and UTF-32 by where mostly-ASCII text leaves its zero bytes."""
    columns = [data[offset:4096:4] for offset in range(4)]
    zeros = tuple(2 * column.count(0) > len(column) for column in columns)
    encodings: dict[tuple[bool, ...], str] = {
        (False, True, True, True): "utf-32-le",
        (True, True, True, False): "utf-32-be",
        (False, True, False, True): "utf-16-le",
        (True, False, True, False): "utf-16-be",
    }
    return encodings.get(zeros)
