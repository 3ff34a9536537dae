import tomllib
from pathlib import Path

from testbed.scenario.source import Source
from testbed.scenario.topology import load_topology
from testbed.topology.file import TopologyTable


def load(table="", *, hosts=4, flag=None, rate_bps=None, delay_s=None, folder=Path(), **flags):
    """Load the keys of a scenario's [topology] table, which begin on line 2."""
    text = "[topology]\n" + table.replace("[[links]]", "[[topology.links]]")
    text = text.replace("[[schedule]]", "[[topology.schedule]]")
    source = Source(tomllib.loads(text), folder / "scenario.toml", text)
    parsed = source.parse(TopologyTable, source.data["topology"], "topology")
    flags |= {"topology": flag, "rate": rate_bps, "delay": delay_s}
    return load_topology(parsed, source, hosts=hosts, flags=flags)
