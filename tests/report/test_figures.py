"""Figures as Python gets them: their layout at both widths, each policy's look, and the axis of a sweep."""

import io
import itertools
import math

import matplotlib
import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

import testbed
from testbed.report.looks import looks_of, nested
from testbed.scenario.source import presets
from tests.report.layout import drawn_texts, flaws
from tests.report.support import FIXTURES, stored_sweep
from tests.support import run

QUICK = {"predict": True, "buckets": "2", "policies": ["overlap", "net-fair", "app-priority"]}


def looks_named(*names):
    policy = testbed.load_result(FIXTURES / "prediction.json").policies[0]
    return looks_of(policy.model_copy(update={"name": name}) for name in names)


def symbols(figure):
    """The colour and marker of each policy in the legend."""
    (legend,) = figure.legends
    boxes = [
        item.get_children() for column in legend._legend_handle_box.get_children() for item in column.get_children()
    ]
    marks = {text.get_text(): symbol.get_children() for symbol, text in boxes}
    return {
        name: (to_hex(own[-1].get_markeredgecolor()), own[-1].get_marker())
        for name, own in marks.items()
        if "-" in name and " " not in name
    }


def marked_at(axes, marker):
    (line,) = (line for line in axes.lines if line.get_marker() == marker and len(line.get_xdata()))
    return list(line.get_xdata()), list(line.get_ydata())


@pytest.mark.parametrize("folder", ["awkward", "swept"])
def test_nothing_overlaps_in_a_papers_column(request, folder):
    figures = testbed.load_result(request.getfixturevalue(folder)).figures(width="column")
    assert {name: flaws(figure) for name, figure in figures.items()} == {name: [] for name in figures}
    assert {figure.get_figwidth() for figure in figures.values()} == {3.3}


def test_a_legend_only_names_symbols(swept):
    figure = testbed.load_result(swept).figure("gain")
    texts = [text.get_text() for text in figure.legends[0].get_texts()]
    assert {"net-fair", "app-priority", "measured", "predicted", "untrusted"} <= set(texts)
    assert not any("(" in text or " are " in text for text in texts)
    assert "Model-blind: net-fair and net-newest. Knowing the model: app-priority." in figure.caption


def test_a_policy_looks_the_same_in_any_company(tmp_path):
    (mine := tmp_path / "my-queue.toml").write_text('scheduler = "lanes"\nqueue = "least-sent"')
    alone = testbed.predict(buckets="2", policies=["overlap", mine, "net-newest"]).figure("gain")
    others = ["net-fair", "net-newest", "app-priority", mine, "overlap"]
    crowded = symbols(testbed.sweep(**QUICK | {"policies": others}, workers=[2, 3]).figure(width="column"))
    assert symbols(alone) == {name: crowded[name] for name in ("my-queue", "net-newest")}
    assert all(len(set(each)) == 4 for each in zip(*crowded.values(), strict=True))


def test_no_two_policies_look_alike():
    shipped, own = list(presets("policy")), [f"mine{number}" for number in range(40)]
    looks = looks_named(*shipped, *own)
    assert len({(look.colour, look.marker) for look in looks.values()}) == len(looks)
    assert len({look.colour for look in looks_named(*own[:30]).values()}) == 30
    assert looks == looks_named(*reversed(own), *shipped)
    usual = looks_named(
        "serial", "overlap", "overlap-fair", "lanes", "net-fair", "net-newest", "app-priority", "mine"
    )
    assert all(len({look[part] for look in usual.values()}) == 8 for part in (0, 1))


def test_a_curve_is_wider_than_those_that_would_hide_it():
    curves = {"a": [1, 2, 3], "b": [1, 2, 3.001], "c": [1, 2, math.nan], "apart": [3, 1, 2]}
    looks = nested(looks_named(*curves), [curves])
    for below, above in itertools.pairwise(looks[name] for name in "abc"):
        assert below.line["linewidth"] > above.line["linewidth"] + 1
        assert below.point()["markersize"] > above.point()["markersize"] + 1
        assert below.line["zorder"] < above.line["zorder"]
    assert looks["apart"].line["linewidth"] == looks["c"].line["linewidth"]


def test_a_figure_can_be_restyled_and_leaves_matplotlib_as_it_was():
    prediction = testbed.load_result(FIXTURES / "prediction.json")
    with matplotlib.rc_context({"text.usetex": True, "pdf.fonttype": 3, "savefig.bbox": "tight"}):
        before = dict.copy(matplotlib.rcParams)
        figure = prediction.figure()
        figure.axes[0].set_xlabel("$t$")
        figure.savefig(pdf := io.BytesIO(), format="pdf")
        figure.savefig(png := io.BytesIO(), format="png", dpi=50)
        assert dict.copy(matplotlib.rcParams) == before
    assert b"/Type3" not in pdf.getvalue()
    assert b"DejaVuSans-Oblique" in pdf.getvalue()
    assert imread(io.BytesIO(png.getvalue())).shape[1] == 360
    assert prediction.figure().axes[0].get_xlabel() == "Predicted iteration time (ms)"


@pytest.mark.parametrize(
    ("axis", "label", "places", "ticks"),
    [
        ({"workers": [8, 2, 4]}, "Workers", [2, 4, 8], ["2", "4", "8"]),
        ({"delay": ["0", "50us", "1ms"]}, "Delay (ms)", [0, 0.05, 1], ["0", "0.05", "1"]),
        ({"ecn": ["32KiB", "1MiB"]}, "ECN (MiB)", [1 / 32, 1], ["0.03125", "1"]),
        ({"app-priority.credit": ["8MB", "32MB"]}, "app-priority.credit (MB)", [8, 32], ["8", "32"]),
        ({"algorithm": ["tree", "ring"]}, "Algorithm", [0, 1], ["tree", "ring"]),
        ({"clip": [False, True], "policies": None}, "Clip", [0, 1], ["false", "true"]),
    ],
)
def test_a_sweep_is_drawn_against_its_axis(axis, label, places, ticks):
    sweep = testbed.sweep(**QUICK | axis)
    figure = sweep.figure("gain-over-overlap", width="column")
    (axes,) = figure.axes
    assert (axes.get_xlabel(), [text.get_text() for text in axes.get_xticklabels()]) == (label, ticks)
    xs, ys = marked_at(axes, "s")
    assert xs == pytest.approx(places, abs=0.4 if label in ("Algorithm", "Clip") else 1e-9)
    frame = sweep.to_dataframe()
    assert sorted(ys) == sorted(frame[frame.policy == "app-priority"].predicted_speedup_over_overlap)
    assert flaws(figure) == []


def test_a_curve_along_the_rate_passes_through_the_points():
    sweep = testbed.sweep(**QUICK, rate=["1gbit", "10gbit", "40gbit"])
    curve = list(zip(*marked_at(sweep.figure("iteration").axes[0], "v"), strict=True))
    assert len(curve) > 3
    for point in sweep.points:
        assert pytest.approx((point.rate_bps / 1e9, point.policies[0].predicted_ms)) in curve


def test_measured_points_lie_at_their_values(tmp_path):
    sweep = stored_sweep(tmp_path, workers=[2, 8], buckets="2", policies=["overlap"])
    times_ms = [point.policies[0].iteration_ms.median for point in sweep.points]
    assert marked_at(sweep.figure("iteration").axes[0], "v") == ([2, 8], times_ms)
    assert sweep.figure("accuracy").axes[0].get_xlabel() == "Workers"


def test_each_of_several_jobs_has_a_panel():
    sweep = testbed.sweep("take-turns", predict=True, policies=["overlap"], straggler=[1, 2])
    alone = testbed.predict("take-turns", policies=["overlap"], straggler=2, seed=sweep.seed).policies[0]
    drawn = {axes.get_title("left"): marked_at(axes, "v")[1][1] for axes in sweep.figure().axes}
    assert drawn == pytest.approx({job.name: job.predicted_ms for job in alone.jobs})
    assert list(sweep.to_dataframe().job) == 2 * list(drawn)


def test_another_axis_and_width_can_be_chosen(tmp_path):
    sweep = testbed.sweep(**QUICK, workers=[2, 3, 4], ratio=[0.5, 1], out=tmp_path)
    for against, expected in ((None, {"Workers", "ratio 0.5"}), ("ratio", {"1/2", "3 workers"})):
        assert expected <= {text.get_text() for text in drawn_texts(sweep.figure(against=against))}
    done = run("report", tmp_path, "--figures", tmp_path / "f", "--width", "column", "--against", "ratio")
    assert done.returncode == 0, done.stderr
    svg = (tmp_path / "f" / "gain-over-overlap.svg").read_text()
    assert 'width="237.6pt"' in svg
    assert "Compute time / communication time" in svg


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sweep", {"name": "gian"}, "no figure 'gian'. Did you mean 'gain'"),
        ("sweep", {"against": "workers"}, "does not vary 'workers'. Known: ratio"),
        ("bench", {"width": "colum"}, "Did you mean 'column'"),
        ("bench", {"against": "workers"}, "only a sweep"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(testbed.InputError, match=message):
        testbed.load_result(FIXTURES / f"{name}.json").figure(**options)
