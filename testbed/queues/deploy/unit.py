"""A `testbed shape` command as a service of systemd's, in which every argument stays one word of plain text."""

import os
import re
import sys
from collections.abc import Sequence

from testbed.core.errors import MachineError


def text(interface: str, flags: Sequence[str], *, is_watcher: bool) -> str:
    """The service follows its interface: it starts when that appears, and stops when it goes."""
    device = f"sys-subsystem-net-devices-{_escaped(interface, r'[A-Za-z0-9_.]')}.device"
    if is_watcher:  # it puts back what was there as it ends. Status 2 is a refusal, which would only be repeated
        service = ["Type=exec", "Restart=on-failure", "RestartSec=2", "RestartPreventExitStatus=2"]
    else:
        service = ["Type=oneshot", "RemainAfterExit=yes", f"ExecStop={_command(interface, ['--undo'])}"]
    lines = [
        *("[Unit]", f"Description=The training queue on {_escaped(interface, r'[A-Za-z0-9_.-]')}"),
        *(f"BindsTo={device}", f"After={device} network-online.target", "Wants=network-online.target"),
        *("", "[Service]", f"ExecStart={_command(interface, flags)}", *service),
        *("", "[Install]", f"WantedBy={device}"),
    ]
    return "\n".join(lines)


def _command(interface: str, flags: Sequence[str]) -> str:
    if re.search(r"""["'\\\x00-\x1f\x7f]""", sys.executable):
        raise MachineError(f"systemd starts no program with a quote or a backslash in its path: {sys.executable}")
    # systemd expands variables in the arguments, but not in the program's path.
    arguments = [word.replace("$", "$$") for word in ("-m", "testbed", "shape", *flags, "--", interface)]
    return " ".join(_word(each) for each in (sys.executable, *arguments))


def _word(word: str) -> str:
    if re.fullmatch(r"[\w/.,:=-]+", word, re.ASCII):
        return word
    return '"' + _escaped(word, r"""(?!["'\\])[ -~]""").replace("%", "%%") + '"'


def _escaped(word: str, plain: str) -> str:
    """Write each byte that does not match the pattern `plain` by its number."""
    return "".join(chr(byte) if re.fullmatch(plain, chr(byte)) else f"\\x{byte:02x}" for byte in os.fsencode(word))
