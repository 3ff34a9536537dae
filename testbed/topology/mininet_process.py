"""The process that runs a user's Mininet file for its graph. `testbed.topology.mininet_file` starts it.

Such files are often scripts too, which clean up, start a network and register handlers for their end. So this
process can start no other, and Mininet's classes here only record what they are given: the file's own link and node
classes are really called, and tell their settings that way. This guards against accidents, not a hostile file.
"""

import inspect
import json
import numbers
import os
import pickle
import re
import sys
import traceback
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from mininet.link import Intf, Link, TCIntf
from mininet.net import Mininet
from mininet.node import Controller, Host, Node, Switch
from mininet.nodelib import NAT
from mininet.topo import Topo
from mininet.util import splitArgs

from testbed.core.errors import InputError, suggest

_MODULE = "custom_topology"
_ADVICE = 'Reading a topology runs nothing: put this under `if __name__ == "__main__":`.'
_COMMANDS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2}
"""Python's audit events that run a program, and which of their arguments is the command."""
_PROCESSES = ("os.fork", "os.forkpty", "os.kill", "os.killpg")
_FORWARDING = re.compile(r"(?:ip_forward|\.forwarding)\s*=\s*1|echo 1 *>.*forward")
_SHAPING_COMMAND = re.compile(r"\b(?:tc|mtu)\b")
_QDISC_COMMAND = re.compile(r"\btc\s+(?:qdisc|class)\b")
_CPU_LIMITS = ("cpu", "cores", "sched")
_MININET_ARGUMENTS = inspect.signature(Mininet.__init__)

_added_nodes: defaultdict[Topo, list[str]] = defaultdict(list)
_added_links: defaultdict[Topo, list[tuple[str, str, int]]] = defaultdict(list)
_notes: list[str] = []


class _Refused(InputError, PermissionError):
    """The file tried to start a program. It is an OSError too, so that a library's probe on import survives it."""


class _Constructed(BaseException):
    """A network or a node was about to be made. It passes through the file's `except Exception`."""

    def __init__(self, made: object, options: Mapping[str, Any]) -> None:
        super().__init__(f"it makes a {type(made).__name__}. {_ADVICE}")
        self.made, self.options = made, options


class _End:
    """A stand-in for the node at one end of a link."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.settings: dict[str, Any] | None = None

    def newPort(self) -> int:
        return 0

    def addIntf(self, *_: Any, **__: Any) -> None:
        pass

    def cmd(self, *words: Any, **_: Any) -> str:
        if _SHAPING_COMMAND.search(command := " ".join(map(str, words))):
            raise InputError(f"its class runs {command!r:.80}, which cannot be read. Use options such as bw.")
        return ""


def main() -> None:
    request = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.argv = [request["path"]]
    sys.path.append(os.path.dirname(os.path.realpath(request["path"])))  # noqa: PTH120
    sys.dont_write_bytecode = True
    _make_mininet_record()
    sys.addaudithook(_forbid)
    try:
        answer = _read(**request)
    except (Exception, SystemExit, _Constructed) as error:  # noqa: BLE001 (a user's code may raise anything)
        what = str(error) if isinstance(error, InputError | _Constructed) else f"{type(error).__name__}: {error}"
        answer = {"line": _line(error, request["path"]), "error": what}
    json.dump(answer, answers, default=lambda each: float(each) if isinstance(each, numbers.Real) else repr(each))
    for stream in (answers, sys.stdout, sys.stderr):
        stream.flush()
    os._exit(0)  # without the file's exit handlers and threads


def _forbid(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _COMMANDS:
        command = arguments[_COMMANDS[event]]
        words = command if isinstance(command, list | tuple) else [command]
        raise _Refused(f"it runs the command {' '.join(map(os.fsdecode, words))!r:.100}. {_ADVICE}")
    if event in _PROCESSES:
        raise _Refused(f"it calls {event}. {_ADVICE}")
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")) and arguments[2] & os.O_ACCMODE:
        raise _Refused(f"it writes to {arguments[0]}. {_ADVICE}")


def _make_mininet_record() -> None:
    add_node, add_link = Topo.addNode, Topo.addLink

    # A finished Topo has merged nodes of one name, and lost the order of its links.
    def record_node(topo: Topo, name: str, **options: Any) -> Any:
        _added_nodes[topo].append(name)
        return add_node(topo, name, **options)

    def record_link(topo: Topo, node1: str, node2: str, *args: Any, **options: Any) -> Any:
        if unknown := [str(end) for end in (node1, node2) if end not in topo.g.node]:
            raise InputError(
                f"a link has an unknown node {unknown[0]!r}. {suggest(unknown[0], map(str, topo.g.node))}"
            )
        key = add_link(topo, node1, node2, *args, **options)
        _added_links[topo].append((node1, node2, key))
        return key

    def stop_network(*args: Any, **options: Any) -> NoReturn:
        raise _Constructed(args[0], _MININET_ARGUMENTS.bind(*args, **options).arguments)

    def stop_node(node: Node, name: str, inNamespace: bool = True, **options: Any) -> NoReturn:
        raise _Constructed(node, {**options, "inNamespace": inNamespace})

    def record_interface(interface: Intf, bw: Any = None, **options: Any) -> None:
        if bw is not None or options or interface.node.settings is None:
            interface.node.settings = {"bw": bw, **options}

    Topo.addNode, Topo.addLink = record_node, record_link
    Mininet.__init__, Node.__init__ = stop_network, stop_node
    Controller.__init__ = lambda *_, **__: None  # a script may make one for its network
    Intf.config = TCIntf.config = record_interface
    Link.makeIntfPair = staticmethod(lambda *_, **__: None)


def _read(path: str, text: str, choice: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    name, positional, keywords = splitArgs(choice)
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = path
    namespace = vars(module)
    network: Mapping[str, Any] = {}
    try:
        exec(compile(text, path, "exec"), namespace)
    except _Constructed as stop:
        if not isinstance(stop.made, Mininet):
            raise
        network = stop.options
        _notes.append(f"It is read only up to line {_line(stop, path)}, where it would start a network.")
    if network.get("topo") is not None and not (choice or arguments or namespace.get("topos")):
        topo = network["topo"]
    else:
        topo = _choose(namespace, name, arguments)(*positional, **{**keywords, **arguments})
    if not isinstance(topo, Topo):
        raise InputError(f"its entry in `topos` should return a Topo, not {topo!r:.40}")

    def usual(kind: str, table: str, otherwise: type) -> Any:
        own = namespace.get(table)
        return network.get(kind) or (own.get("default", otherwise) if isinstance(own, dict) else otherwise)

    links = _links(topo, usual("link", "links", Link), network.get("intf"))
    forwarding = _forwarding(topo, usual("host", "hosts", Host))
    # A gateway with one link leads out of the network, and carries none of a job's traffic.
    unused = {node for node in forwarding if len(topo.ports.get(node, ())) < 2}
    nodes = [node for node in _added_nodes[topo] if node not in unused]
    return {
        "hosts": [str(node) for node in nodes if not topo.isSwitch(node) and node not in forwarding],
        "switches": [str(node) for node in nodes if topo.isSwitch(node) or node in forwarding],
        "links": [(str(a), str(b), settings) for a, b, settings in links if not {a, b} & unused],
        "notes": _notes,
    }


def _choose(namespace: Mapping[str, Any], name: str, arguments: Mapping[str, Any]) -> Callable[..., object]:
    """Choose the topology: an entry of `topos`, as `mn --custom` would, or else a class."""
    topos: dict[str, Callable[..., object]] = found if isinstance(found := namespace.get("topos"), dict) else {}
    classes = {
        key: value
        for key, value in namespace.items()
        if isinstance(value, type) and issubclass(value, Topo) and value is not Topo
    }
    own = {key: value for key, value in classes.items() if value.__module__ == _MODULE}
    if name:
        known: dict[str, Callable[..., object]] = {**classes, **topos}
        if name not in known:
            raise InputError(f"it has no entry in `topos` or Topo class called {name!r}. {suggest(name, known)}")
        return known[name]
    if arguments and len(own) == 1 and topos and not any(_takes(entry, arguments) for entry in topos.values()):
        _notes.append(f"Nothing in `topos` takes these arguments, so they go to the class {next(iter(own))}.")
        topos = {}
    offered: Mapping[str, Callable[..., object]] = topos or own
    if not offered:
        raise InputError(
            "it defines neither `topos` nor a subclass of mininet.topo.Topo. If it adds its nodes and links to a "
            "Mininet object, move those calls into the `build` method of such a class."
        )
    if len(offered) > 1:
        raise InputError(f"it defines {', '.join(offered)}. Choose one, as in file.py:{next(iter(offered))}.")
    return next(iter(offered.values()))


def _takes(function: Callable[..., object], arguments: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind_partial(**arguments)
    except TypeError:
        return False
    return True


def _links(topo: Topo, usual: Callable[..., object], intf: object) -> list[tuple[str, str, dict[str, Any]]]:
    if len(topo.links()) != len(_added_links[topo]):
        raise InputError("every link must be added with self.addLink")
    links = []
    for a, b, key in _added_links[topo]:
        try:
            options = {**({"intf": intf} if intf else {}), **topo.linkInfo(a, b, key)}
            links.append((a, b, _settings(options.pop("cls", None) or usual, options)))
        except InputError as error:
            raise InputError(f"the link from {a} to {b}: {error}") from None
    return links


def _settings(make_link: Callable[..., object], options: dict[str, Any]) -> dict[str, Any]:
    """Return what both of a link's interfaces would be configured with, apart from their addresses."""
    ends = _End(str(options.pop("node1"))), _End(str(options.pop("node2")))
    make_link(*ends, **options)
    if ends[0].settings is None or ends[1].settings is None:
        raise InputError("its class configures its interfaces in a way of its own. Use TCLink, or a subclass.")
    one, other = (
        {key: value for key, value in settings.items() if key != "ip" and value is not None}
        for settings in (ends[0].settings, ends[1].settings)
    )
    if differing := sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key)):
        raise InputError(f"its two ends differ in {differing[0]!r}, but links are the same in both directions")
    return one


def _forwarding(topo: Topo, usual: Callable[..., object]) -> set[str]:
    """Find the nodes that Mininet counts among the hosts, but that are routers or gateways."""
    classes, certain, outside = {}, set(), set()
    for name in filter(lambda name: not topo.isSwitch(name), _added_nodes[topo]):
        classes[name], options = _node(name, dict(topo.nodeInfo(name)), usual)
        if limit := next((key for key in _CPU_LIMITS if options.get(key) is not None), None):
            raise InputError(f"{name!r} has the option {limit!r}, but hosts cannot be given CPU limits")
        if issubclass(classes[name], NAT | Switch):
            certain.add(name)
        elif not options["inNamespace"]:
            outside.add(name)
    if certain | outside != classes.keys():
        certain |= outside
    if shaping := sorted({kind.__name__ for kind in classes.values() if _says(kind, _QDISC_COMMAND)}):
        _notes.append(f"The tc commands of {', '.join(shaping)} are ignored. Give the links options such as bw.")
    others = {name: kind for name, kind in classes.items() if name not in certain}
    links = Counter(end for a, b, _ in _added_links[topo] for end in (a, b))
    routers = {name for name, kind in others.items() if _is_router(kind)}
    guessed = {name for name, kind in others.items() if links[name] > 1 and not issubclass(kind, Host)} - routers
    # Where every node is of such a class, they are the hosts.
    if routers | guessed == others.keys():
        return certain if routers == others.keys() else certain | routers
    if guessed:
        _notes.append(f"These have several links and are no Host, so they count as routers: {sorted(guessed)}.")
    return certain | routers | guessed


def _node(name: str, info: dict[str, Any], usual: Callable[..., object]) -> tuple[type, Mapping[str, Any]]:
    """Return a node's class and options, which `custom` or `partial` may hide in a function."""
    try:
        (info.pop("cls", None) or usual)(name, **info)
    except _Constructed as stop:
        return type(stop.made), stop.options
    raise InputError(f"the class of {name!r} is not one of Mininet's nodes")


def _is_router(kind: type) -> bool:
    """Tell a router's class by its name, or by a command in its methods that turns forwarding on."""
    return kind.__name__.lower().endswith("router") or _says(kind, _FORWARDING)


def _says(kind: type, command: re.Pattern[str]) -> bool:
    methods = (each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each))
    texts = (text for method in methods for text in method.__code__.co_consts if isinstance(text, str))
    return any(map(command.search, texts))


def _line(error: BaseException, path: str) -> int | None:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return lines[-1] if lines else None


if __name__ == "__main__":
    main()
