"""A one-node Slurm from Debian's packages, on loopback in namespaces of its own, with nobody being root."""

import os
import pwd
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.namespaces import ENVIRONMENT, wait_until

NODE = "localhost"
_CONFIGURATION = """ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
PluginDir={plugins}
PlugStackConfig={home}/plugstack.conf
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
NodeName={node} NodeAddr=127.0.0.1 CPUs=4 RealMemory=10000
PartitionName=main Nodes={node} Default=YES MaxTime=INFINITE State=UP
"""


class Cluster:
    def __init__(self, cleanup, home, files):
        self._cleanup, self.home = cleanup, home
        (plugins,) = files.glob("usr/lib/*/slurm-wlm")
        user = pwd.getpwnam("daemon") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        self._environment = {
            **{name: value for name, value in ENVIRONMENT.items() if not name.startswith(("SLURM", "SBATCH"))},
            "PATH": f"{files}/usr/bin:{ENVIRONMENT['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, [plugins, plugins.parent, *files.glob("lib/*-linux-*")])),
            "SLURM_CONF": str(home / "slurm.conf"),
        }
        (home / "slurm.conf").write_text(
            _CONFIGURATION.format(node=NODE, user=user.pw_name, home=home, plugins=plugins)
        )
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        (home / "munge.key").chmod(0o600)
        for folder in ("state", "spool"):
            (home / folder).mkdir()

        # When the first process of the PID namespace reads the end of its input, the kernel ends all the others.
        launch = ["unshare", f"--map-user={user.pw_uid}", f"--map-group={user.pw_gid}", "--keep-caps"]
        launch += ["--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-ec"]
        # With 127.0.0.1 alone, getaddrinfo tells Slurm that there is no IPv4.
        script = f"ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname {NODE}; echo ready; read -r"
        holder = cleanup.enter_context(
            subprocess.Popen([*launch, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT)
        )
        assert holder.stdout.readline() == b"ready\n"
        self._holder, spaces = holder, f"/proc/{holder.pid}/ns"
        assert Path(spaces, "net").readlink() != Path("/proc/self/ns/net").readlink()
        self.prefix = ["nsenter", f"--target={holder.pid}", "--user", "--preserve-credentials", "--net", "--uts"]
        self.prefix += ["--mount", f"--pid={spaces}/pid_for_children", f"--wdns={home}"]

        def program(name):
            return next(files.glob(f"usr/sbin/{name}*"))

        paths = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "seed"}
        self._serve(program("munged"), "-F", "-f", *(f"--{flag}={home / name}" for flag, name in paths.items()))
        wait_until((home / "munge.socket").exists)
        self._serve(program("slurmctld"), "-D")
        self._serve(program("slurmd"), "-D", "-N", NODE, "-d", program("slurmstepd"))
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%t").stdout.strip() == "idle", 30)

    def run(self, *command):
        whole = [*self.prefix, *map(str, command)]
        return subprocess.run(
            whole, capture_output=True, text=True, timeout=180, check=False, env=self._environment
        )

    def start(self, *command, **options):
        process = subprocess.Popen([*self.prefix, *map(str, command)], env=self._environment, text=True, **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(self._holder.stdin.close)
        return process

    def jobs(self, states="all"):
        """Each job's state, by its id."""
        listed = self.run("squeue", "--noheader", f"--states={states}", "--format=%i %T").stdout
        return dict(line.split() for line in listed.splitlines())

    def _serve(self, *command):
        with (self.home / "daemons.log").open("a") as log:
            self.start(*command, stdout=log, stderr=log)


@contextmanager
def one_node_slurm():
    files = Path(os.environ.get("TESTBED_SLURM", Path(sys.prefix, "slurm")))
    assert files.is_dir(), f"there is no Slurm in {files}: `scripts/test --slow` unpacks it"
    # pytest's own folders are too deep for a socket's name.
    with tempfile.TemporaryDirectory(prefix="slurm") as home, ExitStack() as cleanup:
        try:
            yield Cluster(cleanup, Path(home), files)
        finally:
            print(Path(home, "daemons.log").read_text()[-4000:])
