"""Write a workload table."""

import csv
import os
from pathlib import Path

from testbed.errors import InputError
from testbed.spec.workload import Workload
from testbed.workloads.sheet import COLUMNS


def check_free(path: Path) -> None:
    """Find out before the work that leads to it."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists already: choose another --out")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: choose another --out")


def save_table(workload: Workload, path: Path) -> None:
    """Never over another file. A name begins with its number, so nothing takes it for a formula or a total."""
    rows = [
        (f"{number}: {layer.name}", layer.bytes, f"{layer.forward_ms:.4f}", f"{layer.backward_ms:.4f}")
        for number, layer in enumerate(workload.layers, 1)
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", newline="") as file:
            try:
                csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
                file.flush()
            except OSError:
                path.unlink()
                raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
