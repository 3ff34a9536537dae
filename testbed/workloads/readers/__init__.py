"""Readers of the files in which users describe a model's layers.

A file's content decides its format, whatever its name. To add a format, write a `Reader` (see base.py) in a file of
its own, and add it to `READERS`.
"""

from testbed.core.errors import InputError
from testbed.schema.workload import Layer
from testbed.workloads.readers import pipedream, table
from testbed.workloads.readers.base import Reader, fold

READERS: tuple[Reader, ...] = (
    pipedream.GraphReader(),
    table.TableReader(),
)
"""The first reader that recognises a text reads it. The table comes last, as it takes a faulty header too."""


def read_layers(text: str, source: str) -> tuple[Layer, ...]:
    """Return the layers that a file's text describes, input layer first. `source` names the file in messages."""
    for reader in READERS:
        if reader.recognises(text):
            return fold(reader.read(text, source), source)
    formats = " nor ".join(reader.description for reader in READERS)
    raise InputError(f"{source} is neither {formats}. If it is a spreadsheet or a document, save it as CSV.")
