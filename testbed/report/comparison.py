"""The page of a comparison, measured or predicted."""

from testbed.report import hosts, words
from testbed.report.page import Block, Page, Section
from testbed.report.sections import method, times
from testbed.report.sections.gain import gain
from testbed.report.sections.lossy import lossy
from testbed.report.sections.occupancy import occupancy
from testbed.report.sections.parallel import parallel
from testbed.report.sections.plans import plans
from testbed.report.sections.shares import shares
from testbed.report.sections.sharing import sharing
from testbed.report.sections.timelines import timelines
from testbed.report.sections.training import training
from testbed.report.sections.trust import Checked, trust
from testbed.report.sections.verdict import verdict
from testbed.schema.result import Prediction, Result


def comparison_page(stored: Result | Prediction, where: str) -> Page:
    scenario = stored.scenario
    result = stored if isinstance(stored, Result) else None
    checks: list[Block] = []
    if result and result.hosts:
        checks += hosts.trust(result)
    elif result:
        checked = [Checked(each.name, each.trusted, each.doubts, each.runs) for each in result.policies]
        checks += trust(checked, "Policy", result.discarded, result.clock)
    estimated = any(job.workload.estimated for job in scenario.jobs)
    names = [job.name for job in scenario.jobs]
    page = Page(
        kind=f"Measured comparison, on the {result.clock} clock" if result else "Prediction",
        title=f"{len(names)} jobs: {words.listed(names)}"
        if names[1:]
        else f"{stored.workload.name} on {scenario.jobs[0].cast}",
        subtitle=f"{method.network(scenario.topology)}." + " Compute times are estimates." * estimated,
        sections=[
            Section("Verdict" if result else "Predicted verdict", [*verdict(stored)]),
            Section("Times", [*times.times(stored)]),
            Section("Lossy policies", [*lossy(stored)]),
            Section("Parallelism", [*parallel(stored)]),
            Section("Sharing the network", [*sharing(stored)]),
            Section("Timelines", [*timelines(result)] if result else []),
            Section("Packets", [*occupancy(result)] if result else []),
            Section("Training", [*training(result)] if result else []),
            Section("Gain against ratio", [*gain(stored)]),
            Section("Share against knowledge", [*shares(stored)]),
            Section("Trust", [*checks, *times.assumptions(stored.policies)]),
            Section("Reproduce", [*method.reproduce(stored, where)]),
            Section("Setup", [*method.method(stored), *plans(stored)]),
        ],
    )
    return hosts.relabel(page, result, result.hosts) if result and result.hosts else page
