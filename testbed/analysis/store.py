"""A result's folder, and the files in it: the result itself, the ranks' timelines, captures and logs.

One run at a time claims a folder, and every file is written so that a reader never sees half of it.
"""

import itertools
import json
import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

from pydantic import ValidationError

from testbed.core.errors import InputError, RunError
from testbed.core.text import write_whole
from testbed.core.timeline import Timeline
from testbed.schema.exec import ExecResult
from testbed.schema.result import FORMAT, BenchResult, Prediction, Result
from testbed.schema.sweep import SweepResult

RESULT = "result.json"
_TIMELINES, _CAPTURES = "timelines", "captures"

Stored = Result | Prediction | BenchResult | ExecResult | SweepResult
_KINDS: dict[str, type[Stored]] = {"bench": BenchResult, "exec": ExecResult, "sweep": SweepResult}
Out = str | os.PathLike[str] | None
"""The folder that the user named for a result. Without one, a new folder of ./results is made."""


class ResultFolder:
    """The folder of one result. Write to it only inside its `with` block."""

    _TAKEN = "{path} already holds a result, or another run is writing one: choose another --out"

    def __init__(self, out: Out, name: str) -> None:
        if out == "":
            raise InputError("--out is empty: name a folder, or leave it out")
        self._chosen = out is not None
        stamp = time.strftime("%Y%m%d-%H%M%S")
        self.path = Path("results", f"{stamp}-{_slug(name)}") if out is None else Path(out).expanduser()
        self._made: list[Path] = []
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        """Make the folder and lock it. If it is taken, one that the user did not name gets a number."""
        first = self.path
        try:
            for attempt in itertools.count(2):
                if self._try_to_claim():
                    break
                if self._chosen:
                    raise InputError(self._TAKEN.format(path=self.path))
                self.path = first.with_name(f"{first.name}-{attempt}")
        except (OSError, ValueError) as error:
            raise InputError(f"cannot store a result in {self.path}: {error}. Choose another --out") from None
        return self

    def __exit__(self, *_: object) -> None:
        """Unlock the folder. If it has no result, remove what was made for one."""
        with suppress(OSError):
            if not (self.path / RESULT).exists():
                for path in reversed(self._made):
                    path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
        self._lock.close()

    def save(self, result: Stored) -> None:
        self._write(RESULT, to_json(result))

    def save_timelines(self, title: str, timelines: Sequence[Timeline]) -> list[str]:
        """Store one job's timelines, and return the name of each rank's file."""
        names = []
        for rank, timeline in enumerate(timelines):
            names.append(f"{_TIMELINES}/{_slug(title)}-rank{rank}.json")
            self._write(names[-1], json.dumps(_trace(timeline, rank, f"{title}, rank {rank}")))
        return names

    def capture_name(self, title: str) -> str:
        return f"{_CAPTURES}/{_slug(title)}.pcap"

    def open_log(self, name: str) -> BinaryIO:
        """Open a new, unbuffered file in the folder, which the caller closes."""
        path = self.path / name
        try:
            if not path.exists():
                self._made += [each for each in (path.parent, path) if not each.exists()]
                path.parent.mkdir(exist_ok=True)
            elif path.stat().st_size:
                raise InputError(f"{path} already exists: choose another --out")
            return path.open("wb", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out") from None

    def _try_to_claim(self) -> bool:
        self._made = [folder for folder in (*reversed(self.path.parents), self.path) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as lock:
            if sys.platform != "win32":
                import fcntl

                # A lock ends with its holder, so a run that was killed before its first result claims nothing.
                descriptor = os.open(self.path, os.O_RDONLY)
                lock.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
                except OSError:
                    pass  # some network file systems have no locks on folders
            if self._is_used():
                return False
            tempfile.TemporaryFile(dir=self.path).close()  # find out now if it cannot be written
            self._lock = lock.pop_all()
        return True

    def _is_used(self) -> bool:
        return os.path.lexists(self.path / RESULT)

    def _write(self, name: str, text: str) -> None:
        target = self.path / name
        try:
            self._made += [path for path in (target.parent, target) if not path.exists()]
            target.parent.mkdir(exist_ok=True)
            write_whole(target, f"{text}\n".encode(), self.path / ".partial-result", durable=name == RESULT)
        except OSError as error:
            raise RunError(f"cannot write {target}: {error.strerror}") from None


def append(log: BinaryIO, data: bytes) -> None:
    """Write all of the data to a file from `open_log`."""
    try:
        while data:
            data = data[log.write(data) :]
    except OSError as error:
        raise RunError(f"cannot write {log.name}: {error.strerror}") from None


def to_json(result: Stored) -> str:
    return json.dumps(result.model_dump(mode="json"), indent=1)


def load(path: str | os.PathLike[str]) -> Stored:
    """Open a result's folder, or its result.json. Raises InputError."""
    file = Path(path, RESULT) if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged, or no result: {error}") from None
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{file} is no result: it has no format version")
    if version > FORMAT:
        raise InputError(f"{file} has format {version}, and this release reads up to {FORMAT}: upgrade it")
    try:
        if data.get("kind") == "predict":
            return Prediction.model_validate(data)
        return _KINDS.get(str(data.get("kind")), Result).model_validate({**data, "folder": str(file.parent)})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{file} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def within(folder: str | Path, name: str) -> Path:
    """The path of a file that a result names. Raises InputError if it leads out of the result's folder."""
    if "\0" in name or not Path(folder, name).resolve().is_relative_to(Path(folder).resolve()):
        raise InputError(f"{name} lies outside the result's folder")
    return Path(folder, name)


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:120]


def _trace(timeline: Timeline, rank: int, title: str) -> dict[str, object]:
    """A rank's timeline in the Trace Event format, which Perfetto opens."""
    tracks: defaultdict[tuple[int, int], list[dict[str, object]]] = defaultdict(list)
    for number, (start_s, end_s) in enumerate(itertools.pairwise(timeline.marks_s), 1):
        tracks[-2, 0].append(_span(f"timed iteration {number}", start_s, end_s))
    for step in timeline.computes:
        name = f"{step.phase} {step.bucket}"
        tracks[-1, 0].append(_span(name, step.start_s, step.end_s, iteration=step.iteration, bucket=step.bucket))
    # Spans on one track may not overlap, so a lane gets as many rows as it had transfers at once.
    free_at_s: defaultdict[int, list[float]] = defaultdict(list)
    for sent in sorted(timeline.transfers):
        rows = free_at_s[sent.lane]
        row = next((row for row, free_s in enumerate(rows) if free_s <= sent.start_s), len(rows))
        rows[row : row + 1] = [sent.end_s]
        name = f"{sent.kind} {sent.name}"
        tracks[sent.lane, row].append(_span(name, sent.start_s, sent.end_s, bytes=sent.bytes, lane=sent.lane))

    process = rank + 1  # Perfetto takes 0 for the kernel
    events: list[object] = [{"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}]
    for number, ((lane, _), spans) in enumerate(sorted(tracks.items(), key=lambda item: item[0]), 1):
        where = {"pid": process, "tid": 1000 * process + number}
        name = {-2: "iterations", -1: "compute"}.get(lane, f"lane {lane}")
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": name}})
        events += [{**span, **where} for span in spans]
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _span(name: str, start_s: float, end_s: float, **arguments: int) -> dict[str, object]:
    start_us, end_us = round(start_s * 1e6), round(end_s * 1e6)
    return {"ph": "X", "name": name, "ts": start_us, "dur": end_us - start_us, "args": arguments}
