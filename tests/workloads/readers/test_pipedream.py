import pytest

from testbed.core.errors import InputError
from testbed.workloads.readers import read_layers


def node(number, description, forward, size):
    return (
        f"node{number} -- {description} -- forward_compute_time={forward}, "
        f"backward_compute_time={2 * forward}, activation_size=[8.0; 4.0], parameter_size={size}.000\n"
    )


def edges(*pairs):
    return "".join(f"\tnode{tail} -- node{head}\n" for tail, head in pairs)


NODES = (
    node(10, "Linear(in=2, out=2)", 1000, 40)
    + node(1, "Input0", 70, 0)
    + node(2, "Dropout(p=0.2)", 1, 0)
    + node(9, "Conv2d(3, 3)", 100, 36)
    + node(3, "ReLU", 10, 0)
    + node(11, "Embedding(2, 2)", 5, 16)
)
GRAPH = NODES + edges((11, 10), (1, 2), (2, 11), (11, 9), (9, 3))


def test_sorts_by_edges_then_number_and_folds_nodes_without_parameters():
    layers, optimizer_ms = read_layers(GRAPH, "g.txt")
    assert optimizer_ms == 0
    assert [(layer.name, layer.bytes, layer.forward_ms, layer.backward_ms) for layer in layers] == [
        ("node11 Embedding", 16, 6, 12),
        ("node9 Conv2d", 36, 110, 220),
        ("node10 Linear", 40, 1000, 2000),
    ]


@pytest.mark.parametrize(
    "text",
    [GRAPH.replace("\t", ""), GRAPH.replace("\n", "  \n\n"), GRAPH.replace(".000\n", ".000 -- stage_id=0\n")],
)
def test_spacing_and_stages_change_nothing(text):
    assert read_layers(text, "g.txt") == read_layers(GRAPH, "g.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRAPH + edges((10, 2)), "line 12: the edge node10 -- node2 closes a cycle"),
        (GRAPH + edges((3, 3)), "line 12: .*cycle"),
        (GRAPH + edges((3, 4)), "line 12: the edge names node4"),
        (GRAPH + node(9, "ReLU", 1, 0), "line 12: node9 is already defined on line 4"),
        (GRAPH + "\tnode3 -- no", "line 12: .*cut off"),
        (NODES[:-30], "line 6: the node has no parameter_size"),
        (NODES, "line 5: no edges connect node3"),
        (GRAPH.replace("time=100,", "time=100,5,"), "line 4: forward_compute_time is '100,5'"),
        (GRAPH.replace("time=100,", "time=-1,"), "line 4: forward_compute_time is '-1'"),
        (GRAPH.replace("36.000", "1e999"), "line 4: parameter_size"),
        (GRAPH.replace("36.000", "36.5"), "line 4: .*whole"),
    ],
    ids=lambda value: value[-30:],
)
def test_refusal_names_the_line(text, message):
    with pytest.raises(InputError, match=f"^g.txt, {message}"):
        read_layers(text, "g.txt")
