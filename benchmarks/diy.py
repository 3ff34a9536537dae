"""The do-it-yourself baseline: stock Mininet, stock TCLink, and a fresh interpreter per gloo rank.

Prints one JSON object. TCLink's faults and the machine's TCP defaults are left as they are, because
they are part of what is measured. Exit status: 0 done, 1 the run failed, 2 bad input or an unfit machine.
"""

import argparse
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

RANK_SCRIPT = Path(__file__).resolve().with_name("diy_rank.py")
GOODPUT_SHARE = 1448 / 1514
FLOAT_BYTES = 4
SHAPING_QDISCS = {"htb", "tbf", "hfsc"}
DEBIAN_PACKAGES = {
    "ip": "iproute2",
    "tc": "iproute2",
    "ifconfig": "net-tools",
    "ethtool": "ethtool",
    "brctl": "bridge-utils",
    "sysctl": "procps",
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "setsid": "util-linux",
}
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
UNSHARE += ["--pid", "--fork", "--kill-child", "--mount-proc"]

# PyPI's Mininet ships without mnexec. Mininet finds a host's namespace by the process id that it
# started, so every step here execs and none forks.
MNEXEC = r"""#!/bin/sh
steps=
while getopts cdnpa: option; do
    case $option in
        c) ;;
        d) steps="$steps setsid" ;;
        n) steps="$steps unshare --net" ;;
        a) steps="$steps nsenter --net --target $OPTARG" ;;
        p) printf '\001%d\n' $$ ;;
        *) exit 2 ;;
    esac
done
shift $((OPTIND - 1))
exec $steps "$@"
"""


def fail(status: int, message: str) -> NoReturn:
    print(f"diy: {message}", file=sys.stderr)
    sys.exit(status)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rate-gbit", type=float, default=10.0)
    parser.add_argument("--bytes", type=int, default=100_000_000)
    parser.add_argument("--iterations", type=int, default=5, help="timed all-reduces, after one to warm up")
    parser.add_argument("--started-s", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.workers < 2:
        parser.error("--workers must be at least 2")
    if not 0 < args.rate_gbit < math.inf:
        parser.error("--rate-gbit must be a positive number")
    if args.bytes <= 0 or args.bytes % FLOAT_BYTES:
        parser.error(f"--bytes must be a positive multiple of {FLOAT_BYTES}, as the tensor is float32")
    if args.iterations < 1:
        parser.error("--iterations must be at least 1")
    return args


def enter_namespaces(started_s: float) -> NoReturn:
    # An ordinary Debian account has no sbin on its PATH.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    if missing := [tool for tool in DEBIAN_PACKAGES if shutil.which(tool) is None]:
        packages = " ".join(sorted({DEBIAN_PACKAGES[tool] for tool in missing}))
        fail(2, f"cannot find {', '.join(missing)}; on Debian, run: apt-get install {packages}")
    probe = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True, timeout=10)
    if probe.returncode:
        fail(2, f"cannot make namespaces ({probe.stderr.strip()}); allow user namespaces, or use sudo")
    script = [sys.executable, __file__, *sys.argv[1:], "--started-s", repr(started_s)]
    os.execvp(UNSHARE[0], [*UNSHARE, *script])


@contextmanager
def deadline(seconds: float, activity: str) -> Iterator[None]:
    """Bound a block by an alarm, since Mininet's own waits take no timeout."""
    signal.signal(signal.SIGALRM, lambda *_: fail(1, f"{activity} took more than {seconds:.0f} s"))
    signal.alarm(math.ceil(seconds))
    try:
        yield
    finally:
        signal.alarm(0)


def start_star(workers: int, rate_gbit: float) -> list[Any]:
    """Return the hosts. Nothing stops them: the kernel removes everything when PID 1 exits."""
    # Imported late so that Mininet never runs outside the namespaces.
    from mininet.link import TCLink
    from mininet.net import Mininet
    from mininet.nodelib import LinuxBridge

    # Otherwise Mininet raises machine-wide sysctls and limits.
    Mininet.inited = True
    net = Mininet(switch=LinuxBridge, link=TCLink, controller=None)
    switch = net.addSwitch("s1")
    for rank in range(workers):
        net.addLink(net.addHost(f"h{rank}"), switch, bw=rate_gbit * 1000)
    net.start()
    return list(net.hosts)


def is_shaped(host: Any) -> bool:
    """Ask the kernel, because TCLink only logs its failures."""
    output, errors, status = host.pexec(["tc", "-json", "qdisc", "show", "dev", host.defaultIntf().name])
    if status:
        fail(1, f"cannot read the qdiscs of {host.name}: {errors.strip()}")
    return any(qdisc["kind"] in SHAPING_QDISCS for qdisc in json.loads(output))


def run_ranks(hosts: list[Any], args: argparse.Namespace, folder: Path, timeout_s: float) -> list[Any]:
    paths = [folder / f"rank{rank}.json" for rank in range(len(hosts))]
    processes = []
    for rank, host in enumerate(hosts):
        plan = {
            "rank": rank,
            "workers": args.workers,
            "elements": args.bytes // FLOAT_BYTES,
            "iterations": args.iterations,
            "timeout_s": timeout_s,
            "store_path": str(folder / "store"),
            "report_path": str(paths[rank]),
        }
        environment = os.environ | {"GLOO_SOCKET_IFNAME": host.defaultIntf().name, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, str(RANK_SCRIPT), json.dumps(plan)]
        # Standard output is kept for the result alone.
        processes.append(host.popen(command, env=environment, stdout=sys.stderr, stderr=sys.stderr))
    while True:
        statuses = [process.poll() for process in processes]
        if failures := [f"rank {r} ended with status {s}" for r, s in enumerate(statuses) if s]:
            fail(1, "; ".join(failures))
        if None not in statuses:
            return [json.loads(path.read_text()) for path in paths]
        time.sleep(0.1)


def measure(args: argparse.Namespace, folder: Path) -> dict[str, float | bool]:
    mnexec = folder / "mnexec"
    mnexec.write_text(MNEXEC)
    mnexec.chmod(0o755)
    os.environ["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])

    sent_bits = 2 * (args.workers - 1) / args.workers * args.bytes * 8
    wire_s = sent_bits / (args.rate_gbit * 1e9 * GOODPUT_SHARE)
    # On a fast link the CPU is the limit, so also allow for all ranks sharing a mere 1 Gbit/s.
    slowest_s = 3 * wire_s + args.workers * (sent_bits / 1e9 + 0.05)
    timeout_s = 60 + 5 * args.workers + (args.iterations + 1) * slowest_s

    with deadline(30 + args.workers, "building the network"):
        hosts = start_star(args.workers, args.rate_gbit)
    with deadline(timeout_s, "running the ranks"):
        reports = run_ranks(hosts, args, folder, timeout_s)
    with deadline(10 + args.workers, "reading the qdiscs"):
        shaped = all(is_shaped(host) for host in hosts)

    # A collective is over when its slowest rank is done.
    iterations_s = [max(times) for times in zip(*(report["times_s"] for report in reports), strict=True)]
    all_reduce_s = statistics.median(iterations_s)
    private_bytes = statistics.mean(report["private_bytes"] for report in reports) - args.bytes
    return {
        "workers": args.workers,
        "rate_gbit": args.rate_gbit,
        "bytes": args.bytes,
        "startup_s": round(max(report["ready_s"] for report in reports) - args.started_s, 3),
        "private_mb_per_rank": round(private_bytes / 1e6, 1),
        "all_reduce_ms": round(all_reduce_s * 1e3, 3),
        "wire_ms": round(wire_s * 1e3, 3),
        "error": round(all_reduce_s / wire_s - 1, 4),
        "shaped": shaped,
    }


def main() -> None:
    started_s = time.monotonic()
    args = parse_arguments()
    # Neither sign is enough alone: a container's entry point is also PID 1, and anyone can pass the flag.
    if args.started_s is None or os.getpid() != 1:
        enter_namespaces(started_s)
    # PID 1 ignores any signal that it has no handler for.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with tempfile.TemporaryDirectory(prefix="diy-", ignore_cleanup_errors=True) as folder:
        print(json.dumps(measure(args, Path(folder))))


if __name__ == "__main__":
    main()
