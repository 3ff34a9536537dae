import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.core.errors import InputError
from testbed.core.limits import MAX_LAYERS
from testbed.workloads.readers import read_layers

COMMAS = "layer,bytes,forward_ms,backward_ms\n"
SEMICOLONS = COMMAS.replace(",", ";")
ROWS = "conv,7168,0.5,1.234\nfc,411058176,2,1200.25\n"
LAYERS = [("conv", 7168, 0.5, 1.234), ("fc", 411_058_176, 2, 1200.25)]
PRINTED = [
    """Profile

| | layer | bytes | forward\\_ms | backward\\_ms |
|-:|:-|--:|--:|--:|
| 0 | `conv` | 7168 | 0.5 | 1.234 |
| 1 | fc | 411,058,176 | 2 | 1200.25 |
| | **Total** | **411065344** | | |

Measured on one GPU.""",
    """┃ layer ┃ bytes     ┃ forward_ms ┃ backward_ms ┃
┡━━━━━━━╇━━━━━━━━━━━╇━━━━━━━━━━━━╇━━━━━━━━━━━━━┩
│ conv  │ 7168      │ 0.5        │ 1.234       │
│ fc    │ 411058176 │ 2          │ 1200.25     │""",
    """    layer        bytes    forward ms    backward ms
--  -------  ---------  ------------  -------------
 0  conv          7168           0.5          1.234
 1  fc       411058176           2         1200.25""",
    """╒═══════╤═══════════╤════════════╤═════════════╕
│ layer │     bytes │ forward_ms │ backward_ms │
╞═══════╪═══════════╪════════════╪═════════════╡
│ conv  │      7168 │        0.5 │       1.234 │
├───────┼───────────┼────────────┼─────────────┤
│ fc    │ 411058176 │          2 │     1200.25 │
╘═══════╧═══════════╧════════════╧═════════════╛""",
    """  layer      bytes  forward_ms  backward_ms
0  conv       7168         0.5        1.234
1    fc  411058176         2.0     1200.250""",
]


def read(text):
    layers, optimizer_ms = read_layers(text, "m.csv")
    assert optimizer_ms == 0
    return [(layer.name, layer.bytes, layer.forward_ms, layer.backward_ms) for layer in layers]


@pytest.mark.parametrize(
    "text",
    [
        COMMAS + ROWS,
        *((COMMAS + ROWS).replace(",", delimiter) for delimiter in ("\t", ";", " | ", "   ", " , ")),
        "sep=;\n" + SEMICOLONS + "conv;7168;0,5;1,234\nfc;411058176;2;1200,25",
        SEMICOLONS + "conv;7.168;0,5;1,234\nfc;411.058.176;2;1.200,25",
        SEMICOLONS + "conv;7\u202f168;0,5;1,234\nfc;411\xa0058\xa0176;2;1 200,25",
        SEMICOLONS + "conv;7'168;0.5;1.234\nfc;411'058'176;2;1'200.25",
        COMMAS + '"conv","7,168",0.5,1.234\nfc,"411,058,176",2,"1,200.25"',
        COMMAS + 'conv,"7,168",0.5,1.234\nfc,"41,10,58,176",2,1200.25',
        COMMAS + 'conv,7168,"0,5","1,234"\nfc,411058176,2,"1200,25"',
        COMMAS + "conv,7168.000,5e-1,1.234\nfc,4.11058176E+08,2,1200.25",
        'My "model, by layer\n,,,\n\n' + COMMAS + ",,,\n# a note\n" + ROWS + "\n,,,\n",
        ",Backward (ms),,LAYER,Forward ms,Bytes,note,\n0,1.234,,conv,0.5,7168,hi,\n1,1200.25,,fc,2,411058176",
        COMMAS + ROWS + "Total,411065344,2.5,1201.5",
        COMMAS + ROWS + ",411065344,,",
        COMMAS.strip() + ',note\nconv,7168,0.5,1.234,"two\nlines"\nfc,411058176,2,1200.25',
        *PRINTED,
    ],
)
def test_every_spelling_gives_the_same_layers(text):
    assert read(text) == LAYERS


def test_three_decimals_need_no_proof_in_a_plain_csv():
    assert read(COMMAS + "a,4,1.234,2.468") == [("a", 4, 1.234, 2.468)]


def test_names_stay_text():
    text = COMMAS + '007,4,1,1\n"a, ""b""",4,1,1\n$(x) [red],4,1,1\n#1,4,1,1\nNA,4,1,1\nNA,4,1,1'
    assert [row[0] for row in read(text)] == ["007", 'a, "b"', "$(x) [red]", "#1", "NA", "NA"]


def test_rows_without_bytes_fold_into_the_layer_before():
    text = COMMAS + "scale,0,1,2\na,4,10,20\nrelu,0,100,200\nb,8,5,5\nsum,0,1,1"
    assert read(text) == [("a", 4, 111, 222), ("b", 8, 6, 6)]


@pytest.mark.parametrize(
    "rows",
    [
        ",70,7,14\nstem,10,1,2\nbody,60,6,12\nbody.0,20,2,4\nbody.1,40,4,8\nbody.1.conv,40,4,8",
        "stem,10,1,2\nbody/0,20,2,4\nbody/1,40,4,8\nbody,60,6,12",
        "Net,70,7,14\n  stem,10,1,2\n  body,60,0,0\n    a,20,2,4\n    b,40,4,8",
        "Net,--,7,14\n├─Conv2d: 1-1,10,1,2\n├─Sequential: 1-2,--,6,12\n│  └─A: 2-1,20,2,4\n│  └─B: 2-2,40,4,8",
        "Net,70,7,14\n├─stem,10,1,2\n└─body,60,6,12\n│ ├─a,20,2,4\n│ └─b,40,4,8",
    ],
)
def test_parents_do_not_count_again(rows):
    with pytest.warns(UserWarning, match="count only for what is their own"):
        assert [row[1:] for row in read(COMMAS + rows)] == [(10, 1, 2), (20, 2, 4), (40, 4, 8)]


def test_a_parent_keeps_what_is_its_own():
    with pytest.warns(UserWarning, match="such as 'vit'"):
        layers = read(COMMAS + "vit,70,9,9\nvit.b,60,6,6\nvit.b.0,20,2,2\nvit.b.1,40,4,4")
    assert layers == [("vit", 10, 3, 3), ("vit.b.0", 20, 2, 2), ("vit.b.1", 40, 4, 4)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows",
    [
        "attn,30,1,1\nattn.out,10,2,2\nfc,50,1,1",
        "a,8,1,1\nb,4,1,1\nc,2,1,1\nd,1,1,1\ne,1,1,1",
        "1: Net,7,8,8\na,1,2,1\nb,2,1,5\nc,4,5,2",
        "encoder,90,1,1\nmean,20,1,1\nsum,20,1,1\ndecoder,95,1,1",
        "encoder,90,1,1\nmean,20,1,1",
        "a,4,1,1\n b,4,1,1\n-c,4,1,1",
        "layer: 1,4,1,1\nlayer: 2,4,1,1\nlayer: 3,4,1,1",
    ],
)
def test_rows_that_only_resemble_summaries_are_layers(rows):
    assert len(read(COMMAS + rows)) == rows.count("\n") + 1


def test_a_sum_that_may_be_chance_counts_with_a_warning():
    with pytest.warns(UserWarning, match="line 3: 'fc' equals the sum of the 4 layers"):
        assert len(read(COMMAS + "in,9,1,1\nfc,8,4,4\n" + "q,2,1,1\n" * 4)) == 6


def test_rounded_sizes_are_read_with_a_warning():
    with pytest.warns(UserWarning, match="line 2, bytes: '8.00E.07' may have been rounded"):
        layers = read(COMMAS + "a,8.00E+07,1,2\nb,1234,1,2\nTotal,8.00E+07,2,4")
    assert layers == [("a", 80_000_000, 1, 2), ("b", 1234, 1, 2)]


def test_a_layer_may_equal_the_sum_of_those_before():
    assert len(read(COMMAS + "a,1,1,1\nb,2,2,2\nc,3,3,3")) == 3
    assert len(read(COMMAS + "a,1,1,1\nb,1,1,1\nc,1,1,1\nd,3,3,3\nend,0,0,0")) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SEMICOLONS + "a;1.234;1;2", "line 2, bytes: '1.234' is ambiguous.*1234 or 1.234"),
        (SEMICOLONS + "a;1,234;1;2", "line 2, bytes: '1,234' is ambiguous"),
        (SEMICOLONS + "a;4;1,234;2", "line 2, forward_ms: '1,234' is ambiguous"),
        (SEMICOLONS + "a;4;0,5;2\nb;4;1.234;2", "line 3, forward_ms: '1.234' is ambiguous"),
        (SEMICOLONS + "a;4;0,5;2\nb;4;2,345;2\nc;4;1.234;2", "line 4, forward_ms: '1.234' is ambiguous"),
        (COMMAS + "a,1.234,0.5,2", "line 2, bytes: '1.234'.*not a whole number"),
        (COMMAS + "a,1,234,0.5,2", "line 2: .*more cells"),
        (COMMAS.strip() + ",note\na,1,234,0.5,2,", "line 2: .*more cells"),
        (COMMAS + "\na,4,1", "line 3: .*no backward_ms"),
        (COMMAS + '"two\nlines",4,1,1\na,4,1', "line 4: .*no backward_ms"),
        (COMMAS + "a,4,-1,2", "negative"),
        *((COMMAS + f"a,4,{cell},2", "not a number") for cell in ("nan", "inf", "1 ms", "#REF!", "1.2.2024")),
        (COMMAS + ROWS + "Total,5,1,1", "line 4: 'Total' looks like a summary"),
        (COMMAS + "Total,411065344,2.5,1201.5\n" + ROWS, "line 2: 'Total'"),
        (COMMAS + "a,1,1,1\nb,2,1,1\nc,4,1,1\nYhteensä,7,3,3", "line 5: .*sum of the rows"),
        (COMMAS + "Net,7,9,9\na,1,2,1\nb,2,1,5\nc,4,5,2", "line 2: 'Net' is the sum of the rows below"),
        (COMMAS + "Net,7,9,9\na,3,3,3\na.x,1,1,1\na.y,2,2,2\nb,4,5,5", "line 2: 'Net' is the sum"),
        (COMMAS + "in,9,1,1\nmid,7,8,8\na,1,2,1\nb,2,1,5\nc,4,5,2", "line 3: 'mid' is the sum of the 3 layers"),
        (COMMAS + "Sequential,8,3,3\nConv2d,8,2,2\nReLU,0,1,1\nLinear,5,1,1", "line 2: 'Sequential' is the sum"),
        (COMMAS + "a,2,1,1\nb,6,3,3\nmean,4,2,2", "line 4: 'mean' looks like a summary"),
        (COMMAS + ",4,1,1", "line 2: the layer has no name"),
        (COMMAS + '"a,4,1,1\n"b,4,1,1', "line 2: a quote is not closed"),
        (COMMAS + '"' + "a" * 200_000, "line 2: a cell is too long"),
        ("a,4,1,1\n" + COMMAS + ROWS, "line 1: .*above the header"),
        (COMMAS.replace("bytes", "bytse") + ROWS, "line 1: .*'bytse'. Did you mean 'bytes'"),
        (COMMAS.replace("_ms", "_s") + ROWS, "'forward_s'.*milliseconds: convert"),
        ("layer,bytes,backward_ms\na,4,1", "'forward_ms' is missing"),
        (COMMAS.strip() + ",Bytes\n", "appears 2 times"),
        (ROWS, "starts with the header"),
        (COMMAS, "no rows"),
        (COMMAS + "a,0,1,1", "nothing to send"),
        (COMMAS + "a,1e999,1,1", "line 2: .*limit of 4 TiB"),
        (COMMAS + "a,4e12,1,1\nb,4e12,1,1", "line 3: .*limit of 4 TiB"),
        (COMMAS + "a,4,1e999,1", "line 2: .*limit"),
        (COMMAS + "a,4,3e6,1\nb,0,3e6,1", "line 2: .*limit"),
        (COMMAS + "a,4,1,1\n" * (MAX_LAYERS + 1), "limit of 20,000 layers"),
    ],
    ids=lambda value: value[-30:],
)
@pytest.mark.filterwarnings("ignore:.*what is their own")
def test_refusal_names_the_place_and_the_fault(text, message):
    with pytest.raises(InputError, match=f"^m.csv.*{message}"):
        read(text)


@settings(deadline=None, database=None)
@given(st.lists(st.lists(st.text('0123456789.,eE+- "', max_size=7), min_size=3, max_size=3), max_size=3))
def test_any_cells_give_layers_or_an_input_error(rows):
    try:
        layers = read(SEMICOLONS + "\n".join(";".join(["a", *row]) for row in rows))
    except InputError:
        return
    assert layers


@pytest.mark.parametrize("name", ["model", "Net", "BertModel"])
def test_a_row_for_a_model_of_two_layers_is_refused(name):
    with pytest.raises(InputError, match="sum of the 2 layers below it"):
        read_layers(f"{COMMAS}{name},3000,3,6\na,1000,1,2\nb,2000,2,4\n", "table")
