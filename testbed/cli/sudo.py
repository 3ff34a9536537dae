"""Under sudo, the files that a command writes belong to whoever called it."""

import os
import pwd
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from testbed.core import linux

_FOR_THE_MACHINE = {"shape"}
"""What these commands store is the machine's, and stays root's."""


def write_for_caller(arguments: Sequence[str]) -> None:
    """It holds from each file's first byte, so also for a run that is killed."""
    user, group = (os.environ.get(name, "") for name in ("SUDO_UID", "SUDO_GID"))
    if os.geteuid() != 0 or not (user.isdecimal() and group.isdecimal()) or int(user) == 0:
        return
    # Root's bytecode must not land in the caller's installation, nor the caller's in root's.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    if _FOR_THE_MACHINE.intersection(arguments[:1]):
        return
    with suppress(KeyError):  # the cache of fonts would be the caller's, in root's home
        if (home := Path(pwd.getpwuid(int(user)).pw_dir)).is_dir():
            os.environ.setdefault("MPLCONFIGDIR", str(home / ".cache" / "matplotlib"))
    with suppress(PermissionError):  # a container's root may lack the right
        linux.create_files_as(int(user), int(group))
