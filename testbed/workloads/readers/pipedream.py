"""PipeDream's graph.txt: a line per node with its times and parameters, and a line per edge."""

import graphlib
import heapq
import io
import itertools
import math
import re
from typing import NamedTuple

from testbed.core.errors import InputError
from testbed.core.text import quote
from testbed.workloads.readers.base import MAX_ROWS, Reader, Row, too_many_layers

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


class GraphReader(Reader):
    description = "a PipeDream graph.txt"

    def recognises(self, text: str) -> bool:
        top = text.lstrip()[:4096]
        return bool(_GRAPH_LINE.search(top) or re.match(r"node[0-9]+ --", top))

    def read(self, text: str, source: str) -> list[Row]:
        nodes, edges = _read_lines(text, source)
        for edge in edges:
            if unknown := [number for number in (edge.tail, edge.head) if number not in nodes]:
                raise InputError(
                    f"{source}, line {edge.line}: the edge names node{unknown[0]}, which no line defines. "
                    "Add that node, or correct the edge."
                )
        order = _sort(nodes, edges, source)
        _check_connected(nodes, edges)
        return [nodes[number].row for number in order]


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
    """Return the nodes' numbers in topological order, the lowest first wherever the edges leave a choice."""
    sorter = graphlib.TopologicalSorter[int](dict.fromkeys(nodes, ()))
    for edge in edges:
        sorter.add(edge.head, edge.tail)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = set(itertools.pairwise(error.args[1]))
        # Nodes are numbered in execution order, so the edge that leads furthest back is the suspect.
        edge = max(
            (edge for edge in edges if (edge.tail, edge.head) in cycle), key=lambda edge: edge.tail - edge.head
        )
        raise InputError(
            f"{source}, line {edge.line}: the edge node{edge.tail} -- node{edge.head} closes a cycle, "
            "so the layers have no order. Remove or reverse an edge of that cycle."
        ) from None
    ready, order = list[int](), []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _check_connected(nodes: dict[int, _Node], edges: list[_Edge]) -> None:
    """Refuse a graph in pieces. Edges come last, so that is the only sign of a file cut off between two lines."""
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
