import gzip
import os
from pathlib import Path

import pytest

from testbed.core.errors import InputError
from testbed.core.text import read_text

TEXT = "layer,bytes\ncafé – 1,2\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_encoding_gives_the_same_text(tmp_path, encoding, mark, newline):
    path = tmp_path / "a.csv"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(path) == TEXT


def test_falls_back_to_windows_1252(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes(TEXT.encode("cp1252"))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (b"PK\x03\x04rest", "Save the sheet as CSV"),
        (gzip.compress(b"text", mtime=0), "gunzip"),
        (b"one\ntwo\x00\x01", "line 2"),
        (TEXT.encode("utf-16")[:-1], "cut off"),
        (b"\x81\x8d\x90", "Save it in UTF-8"),
    ],
)
def test_refuses_what_is_not_text(tmp_path, data, advice):
    path = tmp_path / "a.csv"
    path.write_bytes(data)
    with pytest.raises(InputError, match=advice):
        read_text(path)


def test_missing_file_names_its_nearest_neighbour(tmp_path):
    (tmp_path / "model.csv").touch()
    with pytest.raises(InputError, match=r"Did you mean .*model\.csv"):
        read_text(tmp_path / "modle.csv")


@pytest.mark.parametrize(
    ("name", "fault"), [("", "folder"), ("no/such", "no such file"), ("x" * 300, "cannot"), ("a\0b", "valid")]
)
def test_bad_paths(tmp_path, name, fault):
    with pytest.raises(InputError, match=fault):
        read_text(tmp_path / name)


def test_reads_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(TEXT.encode())
        assert read_text(Path(f"/dev/fd/{reader}")) == TEXT


def test_an_endless_file_meets_the_limit():
    with pytest.raises(InputError, match="limit of 16 MiB"):
        read_text(Path("/dev/zero"))
