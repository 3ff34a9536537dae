"""A host on which to run `testbed shape`: namespaces of this process's own, and a veth to a peer in another."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from soak_traffic import PEER, STORAGE

from testbed.backends.network import namespaces as sandbox
from testbed.core import linux

TRAFFIC = (sys.executable, str(Path(__file__).with_name("soak_traffic.py")))


def enter() -> None:
    """Go on in a child process, whose namespaces end with it, as does all that it starts."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # connections pile up while the link is down
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    lifeline, keeper = os.pipe()
    if child := os.fork():  # this process stays behind, so that Ctrl-C ends the sandbox
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(keeper)
    sandbox.enter(lifeline)
    linux.mount("tmpfs", "/run", "tmpfs", linux.MS_NOSUID_NODEV_NOEXEC)


def link_to_peer() -> tuple[str, ...]:
    """Start the peer in a namespace of its own, and return the words that run a command there."""
    peer = start("unshare", "--net", *TRAFFIC, "serve")
    peer.stdout.readline()
    there = ("nsenter", f"--target={peer.pid}", "--net")
    sh("ip", "link", "add", "eth1", "type", "veth", "peer", "name", "far", "netns", str(peer.pid))
    for prefix, name, addresses in (((), "eth1", ["10.9.0.1"]), (there, "far", [PEER, STORAGE])):
        for address in addresses:
            sh(*prefix, "ip", "address", "add", f"{address}/16", "dev", name)
        sh(*prefix, "ip", "link", "set", name, "up")
    return there


def start_watcher(*flags: str) -> "subprocess.Popen[str]":
    watcher = start(sys.executable, "-m", "testbed", "shape", "eth1", "--policy", "net-newest", *flags)
    if not watcher.stdout.readline():
        sys.exit("FAILED: the watcher did not start")
    return watcher


def sh(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def start(*command: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def ask(process: "subprocess.Popen[str]") -> Any:
    print(file=process.stdin)
    return json.loads(process.stdout.readline())
