"""Write a report's files, so that a reader never sees half of one and nothing else is written over."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from testbed.core.errors import InputError
from testbed.report.html import SIGNATURE

_HEAD_BYTES = 512


def check_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    try:
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if not head or SIGNATURE.encode() in head:
                return
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Choose another --out") from None
    raise InputError(f"{path} exists and is no report, so it is left as it is: name another file with --out")


def replace(path: Path, data: bytes, flag: str) -> None:
    partial = path.with_name(f".partial-report-{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another place with {flag}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
