"""Run `testbed shape` on a busy host, and check that training's flows keep their levels throughout.

    scripts/soak shape [--duration 600s] [--connections 200] [--request 20kB]

A job of eight TCP lanes is killed and restarted three times, and the link fails twice. All the while, short
connections go to the job's own peer and port, and an upload goes elsewhere. The levels and counters are read with
iproute2's tc, and the kernel announces each change of a class or a filter, so none can slip between two readings.
All of it happens in namespaces of the soak's own.

The exit status is 1 if a lane lost its level, and 3 if none did but the other traffic fell short of what was asked.
"""

import argparse
import array
import json
import re
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import psutil
from harness import table
from shape_host import TRAFFIC, ask, enter, link_to_peer, sh, start, start_watcher
from soak_traffic import LANE_BYTES, PEER, STORAGE

from testbed.core.units import parse_size, parse_time

RATE = "200mbit"
JOBS = 4
FLAPS = {0: "eth1", 2: "far"}
"""During these jobs this end of the link is set down: the host's own, or the peer's, which takes the carrier."""
PATIENCE_S = 60
LEAST_LOAD = 0.95
"""The part of the short connections that must be answered, of those due while the link works."""
RECOVERY_S = 1
"""After an outage, the time until ARP asks for the peer again."""
_TC_GROUP, _NEW_CLASS, _SO_ATTACH_FILTER = 8, 40, 26


class Class(NamedTuple):
    level: int
    sent_bytes: int


NO_CLASS = Class(-1, 0)


def classes() -> dict[int, Class]:
    """The class of each ranked flow, by its source port. The level is -1 until the flow's data is led to it."""
    shown = sh("tc", "-s", "class", "show", "dev", "eth1")
    found = {
        name: Class(int(level), int(sent))
        for name, level, sent in re.findall(r"class htb (\S+) .* prio (\d).*\n Sent (\d+)", shown)
    }
    ranked, admitted = filters("1:"), filters("7e57:")
    return {
        port: found.get(ranked.get(port), NO_CLASS) if port in admitted else NO_CLASS for port in ranked | admitted
    }


def filters(qdisc: str) -> dict[int, str]:
    """The class to which one of the two HTBs sends each single flow, by its source port."""
    shown = sh("tc", "filter", "show", "dev", "eth1", "parent", qdisc)
    found = re.findall(r"flowid (\S+).*\n.*\n.*\n *match (\w{4})\w{4}/ffffffff at 20", shown)
    return {int(port, 16): name for name, port in found}


def levels() -> dict[int, int]:
    return {port: each.level for port, each in classes().items()}


def announcements() -> socket.socket:
    """A socket that gets a message whenever a class or a filter is set or deleted."""
    # Each qdisc that the watcher reads is announced too, with a lower type, and would fill the socket.
    load_type, if_at_least = (0x30, 0, 0, 4 + (sys.byteorder == "big")), (0x35, 0, 1, _NEW_CLASS)
    steps = [load_type, if_at_least, (0x06, 0, 0, 2**16), (0x06, 0, 0, 0)]
    program = array.array("B", b"".join(struct.pack("HBBI", *step) for step in steps))
    made = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
    made.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), program.buffer_info()[0]))
    made.bind((0, _TC_GROUP))
    return made


def seconds_until(condition: Callable[[], bool], what: str) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > PATIENCE_S:
            sys.exit(f"FAILED: {what} within {PATIENCE_S} s. The levels by port are {levels()}")
        time.sleep(0.02)
    return time.monotonic() - began


class Life:
    """One job, from its start until it is killed."""

    def __init__(self) -> None:
        self._job = start(*TRAFFIC, "train")
        self._ports = json.loads(self._job.stdout.readline())
        self._wanted = {port: len(LANE_BYTES) - 1 - position for position, port in enumerate(self._ports)}
        self.ranked_s = seconds_until(lambda: levels() == self._wanted, "the lanes did not get their levels")
        self.readings = self.wrong = self.changes = 0
        self._first = self._count()
        self._announcements = announcements()

    def observe(self, until: float) -> None:
        while True:
            self.readings += 1
            self.wrong += levels() != self._wanted
            with suppress(BlockingIOError):
                while self._announcements.recv(2**16):
                    self.changes += 1
            if time.monotonic() >= until:
                return
            time.sleep(0.2)

    def end(self) -> None:
        """A lane is confirmed if its class counted all that it delivered, and no more than its socket sent."""
        grown = [
            [late - early for late, early in zip(last, first, strict=True)]
            for last, first in zip(self._count(), self._first, strict=True)
        ]
        self.observe(until=0)
        self._announcements.close()
        self.delivered_bytes = sum(delivered for _, delivered, _ in grown)
        self.confirmed = sum(0 < delivered < counted <= most for counted, delivered, most in grown)
        self._job.kill()
        self._job.wait()
        self.forgotten_s = seconds_until(lambda: not levels(), "the killed job's lanes were not forgotten")

    def _count(self) -> list[list[int]]:
        """For each lane, while the job halts: the bytes that its class counted, that it delivered, and sent."""
        sent, found = ask(self._job), classes()
        print(file=self._job.stdin)
        counted = [found.get(port, NO_CLASS).sent_bytes for port in self._ports]
        return [[own, *told] for own, told in zip(counted, sent, strict=True)]


def soak(duration_s: float, per_second: int, request_bytes: int) -> int:
    there = link_to_peer()
    watcher = start_watcher("--rate", RATE, "--subnet", PEER)
    meter = psutil.Process(watcher.pid)
    meter.cpu_percent()
    first_bytes, outage_s = meter.memory_info().rss, min(5, duration_s / 20)
    requests = start(*TRAFFIC, "request", str(per_second), str(request_bytes))
    upload = start(*TRAFFIC, "upload", STORAGE)  # it answers once it has connected, and so before any flap
    lives, uploaded, began = [], [ask(upload)], time.monotonic()
    for number in range(JOBS):
        lives.append(life := Life())
        if end := FLAPS.get(number):
            link = (*(there if end == "far" else ()), "ip", "link", "set", end)
            life.observe(began + duration_s * (number + 0.4) / JOBS)
            sh(*link, "down")
            life.observe(time.monotonic() + outage_s)
            sh(*link, "up")
        life.observe(began + duration_s * (number + 1) / JOBS)
        life.end()
        uploaded.append(ask(upload))
    short, cpu, last_bytes = ask(requests), meter.cpu_percent(), meter.memory_info().rss
    watcher.terminate()
    ended_well = watcher.wait() == 0 and "htb" not in sh("tc", "qdisc", "show", "dev", "eth1")

    headers = ["Job", "Link", "Ranked after", "Readings", "Wrong", "Changes", "Delivered", "Lanes confirmed"]
    rows = [
        [
            *(number + 1, f"{FLAPS[number]} down for {outage_s:g} s" if number in FLAPS else "up"),
            *(f"{life.ranked_s:.2f} s", life.readings, life.wrong, life.changes),
            *(f"{life.delivered_bytes / 1e6:.0f} MB", f"{life.confirmed} of {len(LANE_BYTES)}"),
            f"{life.forgotten_s:.2f} s",
        ]
        for number, life in enumerate(lives)
    ]
    table([*headers, "Forgotten after"], rows)
    print(
        f"In {short['seconds']:.0f} s, {short['opened']} short connections were opened, and {short['answered']} "
        f"answered, which is {short['answered'] / short['seconds']:.0f} a second. The upload delivered "
        f"{uploaded[-1] / 1e6:.0f} MB. The watcher took {cpu:.1f}% of "
        f"a core, and its memory went from {first_bytes / 1e6:.0f} to {last_bytes / 1e6:.0f} MB."
    )
    kept = all((life.wrong, life.changes, life.confirmed) == (0, 0, len(LANE_BYTES)) for life in lives)
    print("The lanes kept their levels throughout." if kept else "FAILED: a lane did not keep its level.")
    if not ended_well:
        print("FAILED: the watcher did not end well and put back what was there.")
    due = per_second * (short["seconds"] - len(FLAPS) * (outage_s + RECOVERY_S))
    loaded = short["answered"] >= LEAST_LOAD * due and all(early < late for early, late in pairwise(uploaded))
    if not loaded:
        print("INCONCLUSIVE: too few short connections were answered, or the upload stood still during a job.")
    return 1 if not (kept and ended_well) else 0 if loaded else 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--duration", type=parse_time, default="600s", help="default: 600s")
    parser.add_argument("--connections", type=int, default=200, help="short ones in each second; default: 200")
    parser.add_argument("--request", type=parse_size, default="20kB", help="what each sends; default: 20kB")
    arguments = parser.parse_args()
    if arguments.duration <= 0 or arguments.connections < 1 or arguments.request < 4:
        parser.error("give a duration above 0, at least one connection, and a request of at least 4 bytes")
    enter()
    sys.exit(soak(arguments.duration, arguments.connections, arguments.request))


if __name__ == "__main__":
    main()
