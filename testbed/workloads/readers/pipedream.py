"""PipeDream's graph.txt: a line per node with its times and parameters, and a line per edge."""

import heapq
import io
import math
import re
from typing import NamedTuple

from testbed.core.errors import InputError
from testbed.schema.workload import Layer
from testbed.workloads.readers.rows import MAX_ROWS, Row, fold, quote, too_many_layers

_NODE_ID = re.compile(r"node([0-9]{1,18})")
_GRAPH_LINE = re.compile(r"^[^\S\n]*node[0-9]+[^\S\n]+--(?:[^\S\n]+node[0-9]+[^\S\n]*$|.*_time=)", re.MULTILINE)
_SEPARATOR = re.compile(r"(?<=\s)--(?=\s)")
_NUMBER = re.compile(r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_FIELDS = {
    key: re.compile(rf"\b{key}\s*=(.*?)(?:,\s*[a-z_]+\s*=|\s--\s|$)")
    for key in ("forward_compute_time", "backward_compute_time", "parameter_size")
}
_CUT_OFF = "Is the file cut off? Copy it again, unchanged, from the profiler."


class _Node(NamedTuple):
    line: int
    row: Row
    is_input: bool


class _Edge(NamedTuple):
    line: int
    tail: int
    head: int


def is_graph(text: str) -> bool:
    top = text.lstrip()[:4096]
    return bool(_GRAPH_LINE.search(top) or re.match(r"node[0-9]+ --", top))


def parse_graph(text: str, source: str) -> tuple[Layer, ...]:
    """The graph's layers in topological order, lowest node number first."""
    nodes, edges = _read_lines(text, source)
    for edge in edges:
        for number in (edge.tail, edge.head):
            if number not in nodes:
                raise InputError(
                    f"{source}, line {edge.line}: the edge names node{number}, which no line defines. "
                    "Add that node, or correct the edge."
                )
    order = _sort(nodes, edges, source)
    _check_connected(nodes, edges)
    return fold((nodes[number].row for number in order), source)


def _read_lines(text: str, source: str) -> tuple[dict[int, _Node], list[_Edge]]:
    nodes: dict[int, _Node] = {}
    edges: list[_Edge] = []
    for line, raw in enumerate(io.StringIO(text), 1):
        content = raw.strip()
        if not content or content.startswith("#"):
            continue
        place = f"{source}, line {line}"
        parts = [part.strip() for part in _SEPARATOR.split(content, maxsplit=2)]
        first = _NODE_ID.fullmatch(parts[0])
        if first and len(parts) == 2 and (second := _NODE_ID.fullmatch(parts[1])):
            edges.append(_Edge(line, int(first[1]), int(second[1])))
        elif first and len(parts) == 3:
            if earlier := nodes.get(int(first[1])):
                raise InputError(f"{place}: {parts[0]} is already defined on line {earlier.line}. Keep one.")
            nodes[int(first[1])] = _read_node(parts, line, place)
        else:
            raise InputError(
                f"{place}: {quote(content)} is neither a node (node1 -- description -- key=value, ...) "
                f"nor an edge (node1 -- node2). {_CUT_OFF}"
            )
        if len(nodes) > MAX_ROWS:
            raise too_many_layers(source)
    return nodes, edges


def _read_node(parts: list[str], line: int, place: str) -> _Node:
    name, description, fields = parts
    forward_ms, backward_ms, size = (_field(fields, key, place) for key in _FIELDS)
    if not size.is_integer():
        raise InputError(f"{place}: parameter_size={size} is not a whole number of bytes.")
    is_input = re.fullmatch(r"Input[0-9]*", description) is not None
    if is_input:
        # That time is data loading, which a real job hides by prefetching.
        forward_ms = backward_ms = 0.0
    row = Row(place, f"{name} {description.partition('(')[0]}".strip(), int(size), forward_ms, backward_ms)
    return _Node(line, row, is_input)


def _field(fields: str, key: str, place: str) -> float:
    match = _FIELDS[key].search(fields)
    if match is None:
        raise InputError(f"{place}: the node has no {key}. {_CUT_OFF}")
    value = match[1].strip()
    if not _NUMBER.fullmatch(value) or math.isinf(float(value)):
        raise InputError(
            f"{place}: {key} is {quote(value)}, not a number of 0 or more with a decimal point. {_CUT_OFF}"
        )
    return float(value)


def _sort(nodes: dict[int, _Node], edges: list[_Edge], source: str) -> list[int]:
    successors: dict[int, list[int]] = {number: [] for number in nodes}
    waiting = dict.fromkeys(nodes, 0)
    for edge in edges:
        successors[edge.tail].append(edge.head)
        waiting[edge.head] += 1
    ready = sorted(number for number, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for head in successors[order[-1]]:
            waiting[head] -= 1
            if not waiting[head]:
                heapq.heappush(ready, head)
    if len(order) < len(nodes):
        edge = _edge_in_cycle([edge for edge in edges if waiting[edge.tail]])
        raise InputError(
            f"{source}, line {edge.line}: the edge node{edge.tail} -- node{edge.head} closes a cycle, "
            "so the layers have no order. Remove or reverse an edge of that cycle."
        )
    return order


def _edge_in_cycle(blocked: list[_Edge]) -> _Edge:
    """Every blocked node has a blocked predecessor, so walking backwards must end in a cycle."""
    into = {edge.head: edge for edge in blocked}
    walked: dict[int, _Edge] = {}
    number = blocked[0].tail
    while number not in walked:
        walked[number] = into[number]
        number = into[number].tail
    cycle = list(walked.values())[list(walked).index(number) :]
    # Nodes are numbered in execution order, so the edge that leads furthest back is the suspect.
    return max(cycle, key=lambda edge: edge.tail - edge.head)


def _check_connected(nodes: dict[int, _Node], edges: list[_Edge]) -> None:
    """Edges come last, so a graph in pieces is the only sign of a file cut off between two lines."""
    neighbours: dict[int, list[int]] = {number: [] for number in nodes}
    for edge in edges:
        neighbours[edge.tail].append(edge.head)
        neighbours[edge.head].append(edge.tail)
    steps = sorted(number for number, node in nodes.items() if not node.is_input)
    frontier = steps[:1]
    reached = set(frontier)
    while frontier:
        found = set(neighbours[frontier.pop()]) - reached
        reached |= found
        frontier += found
    for number in steps:
        if number not in reached:
            raise InputError(
                f"{nodes[number].row.place}: no edges connect node{number} to node{steps[0]}. {_CUT_OFF}"
            )
