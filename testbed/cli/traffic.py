"""What `analyze` found, as text."""

from testbed.cli.console import show, show_table
from testbed.core.units import format_duration, format_rate, format_size
from testbed.schema.capture import Analysis, CollectiveCount

_PAIRS, _FLOWS, _COLLECTIVES = 16, 8, 12


def show_analysis(seen: Analysis) -> None:
    tcp = seen.tcp
    show(
        f"{seen.policy}{f', repeat {seen.repeat}' if seen.repeat else ''}: {seen.file}"
        if seen.policy
        else seen.file
    )
    if seen.scaling:
        show(f"The timed iterations, in the scenario's own time and bytes. It ran with {seen.scaling}.")
    for note in seen.notes:
        show(note, bullet="! ")
    show()
    mean_bps = 8 * tcp.payload_bytes / seen.duration_s if seen.duration_s else 0
    facts = {
        "TCP packets": f"{tcp.packets:,} in {format_duration(seen.duration_s)}"
        + (f", which are {tcp.segments:,} segments on a wire" if tcp.segments > tcp.packets else ""),
        "Payload": f"{format_size(tcp.payload_bytes)}, or {format_size(tcp.wire_bytes)} with headers",
        "Throughput": f"{format_rate(float(f'{mean_bps:.3g}'))} on average, over all hosts",
        "Period": _period(seen),
        "On": "-" if seen.on_share is None else f"{seen.on_share:.0%} of the time",
        "Predictability": "unknown, without two whole iterations"
        if seen.predictability is None
        else f"{seen.predictability:.3f} over {seen.iterations} iterations",
        "Retransmissions": f"{tcp.retransmissions:,} with {format_size(tcp.retransmitted_bytes)}, "
        f"and {tcp.late_packets:,} packets out of order",
        "Capture drops": "not recorded in the file" if seen.dropped is None else f"{seen.dropped:,}",
    }
    for name, text in facts.items():
        show(text, bullet=f"{name:17}")
    pairs = [
        [pair.source, pair.target, format_size(pair.payload_bytes), f"{pair.payload_bytes / tcp.payload_bytes:.1%}"]
        for pair in seen.matrix[:_PAIRS]
    ]
    _table(["from", "to", "payload", "share"], pairs, len(seen.matrix), "pairs of hosts", 2)
    flows = [
        [
            _endpoint(flow.source, flow.source_port),
            _endpoint(flow.target, flow.target_port),
            format_size(flow.payload_bytes),
            f"{flow.packets:,}",
            f"{flow.retransmissions:,}",
        ]
        for flow in seen.flows[:_FLOWS]
    ]
    _table(["flow from", "to", "payload", "packets", "sent again"], flows, len(seen.flows), "flows", 2)
    collectives = [_collective(row) for row in seen.gloo.collectives[:_COLLECTIVES]]
    headers = ["gloo collective", "count", "hosts", "size", "on a link"]
    _table(headers, collectives, len(seen.gloo.collectives), "kinds and sizes", 1)
    if collectives and not seen.policy:
        show("These sizes hold if each host has one rank.")
    if collectives and seen.scaling:
        show("The collectives are those of the whole run, with its warm-up, and at their real, thinned size.")
    show()


def _period(seen: Analysis) -> str:
    measured = f". The ranks measured {_ms(seen.iteration_ms)}" if seen.iteration_ms else ""
    if seen.period_ms is None:
        return f"none found: the traffic is even or irregular, or does not repeat twice{measured}"
    return f"{_ms(seen.period_ms)}, with a correlation of {seen.period_strength:.2f}{measured}"


def _ms(value: float) -> str:
    return f"{value:.1f} ms" if value >= 100 else f"{value:.4g} ms"


def _endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _collective(row: CollectiveCount) -> list[str]:
    sizes = ("unknown" if size is None else format_size(size) for size in (row.size_bytes, row.link_bytes))
    return [row.kind, f"{row.count:,}", str(row.members or "unknown"), *sizes]


def _table(headers: list[str], rows: list[list[str]], total: int, what: str, first_number: int) -> None:
    if rows:
        show()
        show_table(headers, rows, numeric=range(first_number, len(headers)))
    if total > len(rows):
        show(f"These are the largest of {total:,} {what}. --json gives all.")
