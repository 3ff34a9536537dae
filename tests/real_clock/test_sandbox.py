import json
from pathlib import Path

from tests.processes import as_ordinary_user
from tests.support import run, run_json, write_workload


def settings():
    names = ["ipv4/tcp_limit_output_bytes", "ipv4/tcp_slow_start_after_idle", "ipv4/tcp_wmem", "core/wmem_max"]
    return [Path("/proc/sys/net", name).read_text() for name in names]


def test_it_runs_without_root_or_networking_tools_and_changes_nothing(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for program in ("bash", "env", "grep", "stty"):
        (programs / program).symlink_to(
            next(path for path in (Path("/bin", program), Path("/usr/bin", program)) if path.exists())
        )
    workload = write_workload(tmp_path, [500_000] * 2).rename(tmp_path / "$(touch ran); `touch ran`.csv")
    before = settings()
    result = run_json(
        *("compare", "--workload", workload, "--rate", "200mbit", "--policy", "net-newest", "--repeats", 1),
        *("--slow", 1, "--thin", 1, "--clock", "real"),
        cwd=tmp_path,
        env={"PATH": str(programs), "GLOO_SOCKET_IFNAME": "nonesuch"},
        preexec_fn=as_ordinary_user(),
    )
    assert len(result["policies"][0]["runs"][0]["queues"]["h0/eth0"]["leaves"]) == 3
    assert settings() == before
    assert not (tmp_path / "ran").exists()
    assert len(list((tmp_path / "results").glob("*/result.json"))) == 1


def test_doctor_tries_each_feature():
    report = run_json("doctor")
    assert report["ok"]
    assert {"namespaces", "HTB queues", "u32 filters", "gloo over Mininet"} <= {
        check["name"] for check in report["checks"]
    }


def test_doctor_names_the_remedy_for_a_missing_program(tmp_path):
    done = run("doctor", "--json", env={"PATH": str(tmp_path)})
    assert done.returncode == 2
    (failed,) = [check for check in json.loads(done.stdout)["checks"] if check["required"] and not check["ok"]]
    assert "Install bash" in failed["remedy"]


def test_without_user_namespaces_it_tries_sudo_and_then_names_the_remedy(tmp_path):
    sudo = tmp_path / "sudo"
    sudo.write_text('#!/bin/sh\necho "sudo $1: a password is required" >&2\nexit 1\n')
    sudo.chmod(0o755)
    refused = as_ordinary_user(user_namespaces=False)
    done = run(
        "compare", "--clock", "real", cwd=tmp_path, env={"PATH": str(tmp_path)}, preexec_fn=refused, input=""
    )
    assert done.returncode == 2
    assert "sudo -n: a password is required" in done.stderr
    assert "max_user_namespaces" in done.stderr
    assert not (tmp_path / "results").exists()
