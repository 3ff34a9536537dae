"""Mininet's Topo, or a stand-in where that cannot be imported, so that predictions run on any system."""

from typing import TYPE_CHECKING, Any


class StandIn:
    """The part of Topo that the generators and their reader use."""

    def __init__(self, **arguments: Any) -> None:
        self.build(**arguments)

    def build(self, *args: Any, **arguments: Any) -> None:
        pass

    def addNode(self, name: str, **options: Any) -> str:
        return name

    def addHost(self, name: str, **options: Any) -> str:
        return self.addNode(name, **options)

    def addSwitch(self, name: str, **options: Any) -> str:
        return self.addNode(name, isSwitch=True, **options)

    def addLink(self, node1: str, node2: str, **options: Any) -> None:
        pass


if TYPE_CHECKING:
    Topo = StandIn
else:
    try:
        from mininet.topo import Topo
    except ImportError:  # Mininet needs fcntl and resource, which Windows lacks
        Topo = StandIn
