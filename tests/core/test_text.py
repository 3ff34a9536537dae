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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["µ", "é", "€", "café – 1"])
@pytest.mark.parametrize("rows_before", [0, 50_000])
def test_one_letter_beyond_ascii_is_enough(tmp_path, encoding, name, rows_before):
    text = "layer,bytes\n" + "conv,4\n" * rows_before + f"{name},4\n"
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.csv") == text


@pytest.mark.parametrize("text", ["é", "Ã©", "层", "😀", "a+AGEAYg-b", "MZ = 1\n", '# coding: cp1252\nx = "é"\n'])
def test_utf_8_that_resembles_something_else_is_read_as_it_is(tmp_path, text):
    (tmp_path / "a.toml").write_bytes(text.encode())
    assert read_text(tmp_path / "a.toml") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_colours_and_a_last_ctrl_z_go(tmp_path, encoding):
    (tmp_path / "a.log").write_bytes("\x1b[36m├─Conv\x1b[0m\n\x1a".encode(encoding))
    assert read_text(tmp_path / "a.log") == "├─Conv\n"


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"PK\x03\x04rest", "binary"),
        (gzip.compress(b"text", mtime=0), ""),
        (b"one\n" * 99 + b"two\x01", "line 100"),
        (TEXT.encode("utf-16")[:-1], "cut off"),
        (b"\x81\x8d\x90", "binary"),
    ],
    ids=["xlsx", "gzip", "control character", "cut", "no encoding"],
)
def test_refuses_what_is_not_text(tmp_path, data, why):
    path = tmp_path / "a.csv"
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"not a text file: .*{why}.*Save a spreadsheet as CSV"):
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
