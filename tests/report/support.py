"""Stored results for the report to read. Their "measurements" are the simulator's times, with a known spread."""

import json
import re
from html.parser import HTMLParser
from unittest import mock

import testbed
from testbed.analysis.store import ResultFolder
from testbed.analysis.summary import summarise
from testbed.report.terminal import render
from testbed.schema.result import JobRun, Result
from testbed.simulator.predict import Simulator
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"
SPREAD = (1.006, 1.01, 1.008)
"""Each repeat's time over the predicted one."""
AWKWARD = [
    "<script>document.title='ran'</script>",
    r"$\frac{a}{b$ & $x^2$",
    "\"quoted\" 'twice' {{ 7 * 7 }}",
    "模型の訓練",
    "long" * 80 + "-a-" + "name" * 80,
    "long" * 80 + "-b-" + "name" * 80,
    "_</svg><img src=x>\x07",
]


def stored_result(folder, scenario=None, *, doubted=(), absent=(), **changes):
    """`doubted` policies have an untrusted first repeat, and `absent` ones did not run."""
    scenario = scenario or testbed.load_scenario(seed=1)
    template, prediction, simulator = (
        testbed.load_result(FIXTURES / "result.json"),
        testbed.predict(scenario),
        Simulator(scenario),
    )
    runs = []
    with ResultFolder(folder, "") as store:
        for number, policy in enumerate(scenario.policies):
            if policy.name in absent:
                continue
            forecasts = simulator.forecast(policy)
            files = [store.save_timelines(f"{number}-{job}", [each.timeline]) for job, each in enumerate(forecasts)]
            for repeat, factor in enumerate(SPREAD[: scenario.run.repeats], 1):
                jobs = tuple(
                    JobRun(
                        name=job.name,
                        iterations_ms=(1000 * each.iteration_s * factor,) * 2,
                        updates_per_s=1,
                        timelines=own,
                    )
                    for job, each, own in zip(scenario.jobs, forecasts, files, strict=True)
                )
                doubts = ("the CPU was saturated",) * (policy.name in doubted and repeat == 1)
                own = {"policy": policy.name, "repeat": repeat, "jobs": jobs, "doubts": doubts}
                runs.append(template.policies[0].runs[0].model_copy(update=own))
        speedup_over, policies, verdict = summarise(prediction, runs)
        parts = {name: getattr(prediction, name) for name in ("workload", "closed_forms", "scenario")}
        parts |= {"speedup_over": speedup_over, "policies": policies, "verdict": verdict, "discarded": ()}
        result = Result(**{**dict(template), **parts, "folder": str(folder), **changes})
        store.save(result)
    return result


def stored_sweep(folder, measure=None, **axes):
    """`measure` takes a point's scenario and folder, in place of the emulation."""
    measure = measure or (lambda scenario, out: stored_result(out, scenario))
    with (
        mock.patch("testbed.experiments.sweep.plan.measure", lambda scenario, out, *_: measure(scenario, out)),
        mock.patch("testbed.report.write.write_report"),
        mock.patch("testbed.backends.kernel.cache.find", side_effect=testbed.MachineError("there is no kernel")),
    ):
        return testbed.sweep(out=folder, seed=1, **axes)


def awkward_scenario():
    scenario = testbed.load_scenario(seed=1)
    policies = [
        each.model_copy(update={"name": name}) for each, name in zip(scenario.policies, AWKWARD, strict=True)
    ]
    job = scenario.jobs[0]
    job = job.model_copy(update={"workload": job.workload.model_copy(update={"name": AWKWARD[0]})})
    return scenario.model_copy(update={"policies": tuple(policies), "jobs": (job,), "description": AWKWARD[4]})


def shown(page):
    """What the terminal says of a page, on one line."""
    return " ".join(render(page).split())


def edit(folder, change):
    data = json.loads((folder / "result.json").read_text())
    change(data)
    (folder / "result.json").write_text(json.dumps(data))


class Report(HTMLParser):
    """A report's tags, its tables by their headers, and its text by section and by figure."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.tables, self.figures, self.sections, self.code = [], [], {}, {"": ""}, []
        self._open, self._figure, self._section = [], None, ""
        self.feed(path.read_text(encoding="utf-8"))

    @property
    def text(self):
        return " ".join(self.sections.values())

    def row(self, header, first):
        """Of the first table with this header, the row that starts so."""
        headers, *rows = next(table for table in self.tables if header in table[0])
        return dict(zip(headers, next(row for row in rows if row[0] == first), strict=True))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open += [tag] * (tag != "meta")
        if tag == "figure":
            self._figure = self.figures[dict(attributes)["data-name"]] = []
        elif tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        if "style" in self._open:
            return
        if "h2" in self._open:
            self._section = data
            self.sections.setdefault(data, "")
        elif "text" in self._open:
            self._figure.append(data)
        elif "nav" not in self._open:
            self.sections[self._section] += re.sub(r"\s+", " ", data)
        if "td" in self._open or "th" in self._open:
            self.tables[-1][-1][-1] += data
        if "code" in self._open:
            self.code.append(data)
