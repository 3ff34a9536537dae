"""Run a command as root, under sudo or as an ordinary user, without changing the machine.

    python accounts.py WAY SUDO_FILES FOLDER... -- COMMAND...

The account, sudo and its rule exist only in a new mount namespace. The FOLDERS are made reachable there.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from testbed.core import linux

USER = GROUP = 47123
NAME = "testbed-user"
_PLAIN_SUDO = "!fqdn, !syslog, !pam_acct_mgmt, !pam_session, !pam_setcred"
_STAGE = Path("/run/stage")


def main(way, sudo_files, *rest):
    folders, command = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("none", "/", "", linux.MS_PRIVATE_RECURSIVE)
    linux.mount("tmpfs", "/run", "tmpfs", 0, "mode=755")
    _add_account(Path(sudo_files))
    _expose([Path(folder) for folder in folders])
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(Path.cwd()), "LANG": "C.UTF-8"}
    account = {} if way == "root" else {"user": USER, "group": GROUP, "extra_groups": []}
    prefix = ["/usr/bin/sudo", "--non-interactive"] if way == "sudo" else []
    sys.exit(subprocess.call([*prefix, *command], env=environment, **account))


def _add_account(sudo_files):
    shutil.copytree(sudo_files / "usr", _STAGE / "usr", symlinks=True)
    (_STAGE / "usr/bin/sudo").chmod(0o4755)
    (_STAGE / "etc/pam.d").mkdir(parents=True)
    files = {
        "passwd": f"root:x:0:0::{Path.cwd()}/root-home:/bin/sh\n{NAME}:x:{USER}:{GROUP}::{Path.cwd()}:/bin/sh\n",
        "group": f"root:x:0:\n{NAME}:x:{GROUP}:\n",
        "sudoers": f"Defaults {_PLAIN_SUDO}\n{NAME} ALL = NOPASSWD: ALL\n",
        "sudo.conf": "",
    }
    for name, text in files.items():
        (_STAGE / "etc" / name).write_text(text)
    for name in ("usr", "etc"):  # read-only, since it has no upper folder
        linux.mount("overlay", f"/{name}", "overlay", 0, f"lowerdir={_STAGE / name}:/{name}")


def _expose(folders):
    """Python may be in root's home, and pytest's folders are private."""
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders}
    for folder, handle in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                linux.mount("tmpfs", str(parent), "tmpfs", 0, "mode=755")
        if not folder.exists():
            folder.mkdir(parents=True)
            linux.mount(f"/proc/self/fd/{handle}", str(folder), "", linux.MS_BIND)


if __name__ == "__main__":
    os.umask(0o022)
    main(*sys.argv[1:])
