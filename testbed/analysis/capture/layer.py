"""gloo's header as a scapy layer, for looking at single packets and for making them."""

from typing import Any, ClassVar

from scapy.fields import LELongEnumField, LELongField, StrLenField, XLELongField
from scapy.packet import Packet, Raw

from testbed.analysis.capture import gloo


class Gloo(Packet):
    """One message. `Gloo(bytes(packet[TCP].payload))` gives those of a segment that begins with one."""

    name = "gloo"
    fields_desc: ClassVar[list[Any]] = [
        LELongField("total_bytes", None),
        LELongEnumField("opcode", gloo.DATA, gloo.OPCODES),
        XLELongField("slot", 0),
        LELongField("offset", 0),
        LELongField("length", None),
        LELongField("remote_offset", 0),
        StrLenField("data", b"", length_from=lambda message: max(0, message.total_bytes - gloo.HEADER_BYTES)),
    ]

    @property
    def header(self) -> gloo.Header | None:
        """The parsed header, with the collective's `kind` and `number`. None if gloo cannot have sent this."""
        return gloo.parse(bytes(self)[: gloo.HEADER_BYTES])

    def self_build(self) -> bytes:
        if self.total_bytes is not None and self.length is not None:
            return super().self_build()
        filled = self.copy()
        filled.length = len(self.data) if self.length is None else self.length
        if self.total_bytes is None:
            filled.total_bytes = gloo.HEADER_BYTES + (filled.length if self.opcode == gloo.DATA else 0)
        return filled.self_build()

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        start = payload[: gloo.HEADER_BYTES]
        return Gloo if len(start) == gloo.HEADER_BYTES and gloo.parse(start) else Raw

    def mysummary(self) -> str:
        if not (header := self.header):
            return "no gloo header"
        which = f"tag {header.slot}" if header.kind == "send" else header.number
        return f"gloo {header.kind} {which}: {gloo.OPCODES[header.opcode]}, {header.length} bytes"
