"""What every source of a workload yields, and how that becomes layers within the limits."""

from collections.abc import Iterable
from typing import NamedTuple

from testbed.errors import InputError
from testbed.spec.limits import MAX_LAYER_MS, MAX_LAYERS, MAX_WORKLOAD_BYTES
from testbed.spec.units import format_size
from testbed.spec.workload import Layer

# Steps without parameters are not layers, and a profile has about as many again.
MAX_ROWS = 5 * MAX_LAYERS


class Row(NamedTuple):
    """One step of the forward pass, which may have no parameters."""

    place: str
    """Where it came from, to start a message with."""
    name: str
    bytes: int
    forward_ms: float
    backward_ms: float


def fold(rows: Iterable[Row], source: str) -> tuple[Layer, ...]:
    """Give the time of each row without bytes to the layer before it, or else to the first."""
    groups: list[list[Row]] = []
    leading: list[Row] = []
    total_bytes = 0
    for row in rows:
        if not row.bytes:
            (groups[-1] if groups else leading).append(row)
            continue
        groups.append([row])
        total_bytes += row.bytes
        if len(groups) > MAX_LAYERS:
            raise too_many_layers(source)
        if total_bytes > MAX_WORKLOAD_BYTES:
            raise too_many_bytes(row.place)
    if not groups:
        raise InputError(f"{source} has no layer with more than 0 bytes, so there is nothing to send.")
    groups[0] += leading
    return tuple(_merge(group) for group in groups)


def too_many_bytes(place: str) -> InputError:
    return InputError(
        f"{place}: with this layer the workload passes the limit of {format_size(MAX_WORKLOAD_BYTES)}. "
        "Check that the sizes are in bytes."
    )


def too_many_layers(source: str) -> InputError:
    return InputError(
        f"{source} is beyond the limit of {MAX_LAYERS:,} layers, or {MAX_ROWS:,} with those of 0 bytes. "
        "Merge neighbouring layers."
    )


def quote(value: str) -> str:
    return repr(value if len(value) <= 60 else value[:60] + "...")


def _merge(group: list[Row]) -> Layer:
    first = group[0]
    forward_ms = sum(row.forward_ms for row in group)
    backward_ms = sum(row.backward_ms for row in group)
    if max(forward_ms, backward_ms) > MAX_LAYER_MS:
        raise InputError(
            f"{first.place}: layer {quote(first.name)} takes {max(forward_ms, backward_ms):,.10g} ms "
            f"in one pass, beyond the limit of {MAX_LAYER_MS:,.0f} ms."
        )
    return Layer(name=first.name, bytes=first.bytes, forward_ms=forward_ms, backward_ms=backward_ms)
