"""What is read about the machine, from files as other machines have them."""

import pytest

from testbed.backends.machine import cgroup_limits_bytes, processor_in


@pytest.mark.parametrize(
    ("listed", "top", "name", "none"),
    [
        ("0::/slurm/job_7/step", "", "memory.max", "max"),
        ("5:cpu:/other\n4:memory:/slurm/job_7/step\n0::/", "memory", "memory.limit_in_bytes", 2**63 - 4096),
    ],
)
def test_a_jobs_memory_limit_is_found_above_its_own_cgroup(tmp_path, listed, top, name, none):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{listed}\n")
    for group, limit in {"slurm/job_7/step": none, "slurm/job_7": 5000, "slurm": 9000, "slurm/job_8": 1}.items():
        (folder := tmp_path / "sys/fs/cgroup" / top / group).mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{limit}\n")
    assert min(cgroup_limits_bytes(tmp_path)) == 5000


def test_arm_processors_are_told_apart():
    first, second = (
        processor_in(f"CPU implementer\t: 0x41\nCPU part\t: {part}\n" * 2) for part in ("0xd0c", "0xd40")
    )
    assert first != second
