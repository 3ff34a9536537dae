"""The real clock's backend: the emulation server in namespaces of the machine's own kernel."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from testbed.backends.base import Backend, Client
from testbed.backends.channel import Channel, Message, error_in, python_calling
from testbed.backends.machine import FEATURES, SANDBOX
from testbed.core.errors import MachineError, RunError
from testbed.core.progress import Notice, Say


class Sandbox(Client, Backend):
    """The sandbox client. Leaving its block, or the death of this process, ends everything in the sandbox."""

    kernel = platform.release()

    def __init__(
        self, say: Say = lambda _: None, main: str = "testbed.backends.sandbox_main:main", *, sudo: bool = True
    ) -> None:
        """`main` enters the sandbox and answers requests there. With `sudo`, a refusal is retried through sudo."""
        self._say = say
        self._main = main
        self._sudo = sudo
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            refusal = self._launch([])
            if refusal and self._sudo and os.geteuid() != 0 and shutil.which("sudo"):
                self._say(Notice("This machine refuses user namespaces, so the sandbox is started through sudo."))
                self._cleanup.close()
                refusal = self._launch(["sudo"] if sys.stdin and sys.stdin.isatty() else ["sudo", "-n"])
            if refusal:
                error = MachineError(f"this machine refuses new namespaces ({refusal}).")
                raise MachineError(
                    f"{error} {FEATURES[SANDBOX] if self._sudo else 'A job never uses sudo.'}"
                ) from error
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, kind: str, **fields: object) -> None:
        with suppress(BrokenPipeError):  # it may have said why before it went
            self._channel.send(kind, **fields)

    def receive(self) -> Message:
        with self._listening():
            return self._checked(self._channel.receive())

    def read(self) -> Iterator[Message]:
        """Yield the messages that one read completes, for a request that has many answers."""
        with self._listening():
            yield from map(self._checked, self._channel.read())

    def _launch(self, prefix: list[str]) -> str | None:
        """Start the sandbox, and return the reason if the machine refuses it."""
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # A fresh interpreter, because a process with threads cannot enter a user namespace. Under sudo, new
        # bytecode files would belong to root.
        process = subprocess.Popen(
            [*prefix, *python_calling(self._main, options=("-B",) if prefix else ())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )
        # Its exit closes the pipes, which ends the sandbox, and waits until that is gone.
        self._cleanup.enter_context(process)
        assert process.stdin is not None
        assert process.stdout is not None
        self._channel = Channel(process.stdout.fileno(), process.stdin.fileno())
        try:
            return self._channel.receive().get("text")
        except EOFError:
            return self._last_words()

    @contextmanager
    def _listening(self) -> Iterator[None]:
        try:
            yield
        except EOFError:
            raise RunError(f"the sandbox ended unexpectedly: {self._last_words()}") from None

    def _checked(self, answer: Message) -> Message:
        if answer["kind"] == "error":
            raise error_in(answer, self._last_words() if answer["see_log"] else "")
        return answer

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-12:]) or "it was killed, perhaps for lack of memory"
