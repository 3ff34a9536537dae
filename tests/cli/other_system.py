"""`python other_system.py darwin|win32 ARGS` runs `testbed ARGS`, with that system's standard library.

Only the testbed and Mininet see it that way. The other libraries support those systems themselves.
"""

import builtins
import re
import sys
import types

PLATFORM = sys.argv.pop(1)
_NO_MODULES = {"pyroute2"}
_NO_NAMES = {
    "os": r"sched_[gs]et|SCHED_B|pidfd_|O_PATH|O_TMPFILE|eventfd|memfd_|pipe2|posix_fa|fdatasync|splice",
    "socket": r"AF_PACKET|AF_NETLINK|TCP_CONGESTION|TCP_INFO|SO_[A-Z]+FORCE|SO_MARK|SO_PRIORITY|SO_BINDTODEVICE",
    "select": r"epoll|EPOLL",
    "signal": r"pidfd_",
    "mmap": r"MAP_POPULATE|MADV_HUGE",
}
if PLATFORM == "win32":
    _NO_MODULES |= {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
    _NO_NAMES["os"] += (
        r"|SCHED_|fork|gete?[ug]id|getgroups|f?chown|killpg|setsid|sysconf|uname|pread|O_NONBLOCK|O_DIRECTORY"
    )
    _NO_NAMES["socket"] += r"|AF_UNIX|send_fds|recv_fds"
    _NO_NAMES["select"] += r"|poll|POLL"
    _NO_NAMES["signal"] += r"|SIGKILL|SIGHUP|SIGSTOP|SIGWINCH|SIGQUIT|SIGPIPE|SIGUSR|SIGALRM|pthread_"
    _NO_NAMES["mmap"] += r"|MAP_|PROT_|MADV_"
_import = builtins.__import__


class OtherSystem(types.ModuleType):
    def __getattr__(self, name):
        if (self.__name__, name) == ("sys", "platform"):
            return PLATFORM
        if re.match(_NO_NAMES.get(self.__name__, "$^"), name):
            raise AttributeError(f"{PLATFORM} has no {self.__name__}.{name}")
        return getattr(sys.modules[self.__name__], name)

    def __setattr__(self, name, value):
        setattr(sys.modules[self.__name__], name, value)


def import_as_other_system(name, scope=None, *arguments, **options):
    ours = (scope or {}).get("__name__", "").split(".")[0] in {"testbed", "mininet"}
    if ours and name.split(".")[0] in _NO_MODULES:
        raise ModuleNotFoundError(f"{PLATFORM} has no {name}")
    module = _import(name, scope, *arguments, **options)
    return OtherSystem(name) if ours and name in {"sys", *_NO_NAMES} else module


builtins.__import__ = import_as_other_system
__import__("testbed.cli.main").cli.main.main()
