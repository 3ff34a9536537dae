"""Find, load and blame a user's own queue, scheduler or collective algorithm.

`Family.choose` turns what a policy file says into a `Choice`, whose `Plugin` holds a hash of the source. Every
process that needs the class gives that to `load`, which refuses a source with another hash. Only these two run a
user's code, and nothing that reads a result calls them.
"""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import threading
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from testbed.core.errors import InputError, suggest
from testbed.core.text import listed
from testbed.schema.plugin import Plugin
from testbed.schema.scenario import Choice

Base = TypeVar("Base")

_LOADING = threading.RLock()
_LOADED: dict[str, Plugin] = {}
"""The plug-ins that this process has loaded, by the names of their modules."""
_IMPORTED: dict[Path, str] = {}
"""The hash that each user's package had when it was imported, by its first file."""


class PluginError(InputError):
    """A user's class is at fault. The message begins with its file and line."""


@dataclass(frozen=True)
class Family(Generic[Base]):
    """The classes of one kind that a policy file can name."""

    noun: str
    base: type[Base]
    shipped: Mapping[str, object]
    traits: tuple[str, ...] = ()
    """The class attributes that are stored with a plug-in."""

    def choose(self, name: str, folder: Path) -> Choice:
        """Resolve a shipped name, an entry point, `module:Class`, or `file.py:Class` in or from this folder."""
        if name in self.shipped:
            return Choice(name=name)
        source, _, attribute = (name if ":" in name or name.endswith(".py") else self._entry(name)).rpartition(":")
        if not (source and attribute.isidentifier()):
            raise InputError(f"{name!r} names no class. Write file.py:Class or module:Class.")
        if source.endswith(".py"):
            source = str((folder / Path(source).expanduser()).resolve())
            name = f"{Path(source).name}:{attribute}" if ":" in name else name
        plugin = Plugin(source=source, attribute=attribute, sha256=_digest(_read(source)))
        found = self.load(plugin)
        check_attributes(found, self.base)
        traits = {trait: getattr(found, trait) for trait in self.traits}
        return Choice(name=name, plugin=Plugin(**{**dict(plugin), "traits": traits}))

    def load(self, plugin: Plugin) -> type[Base]:
        module = load(plugin)
        found = getattr(module, plugin.attribute, None)
        if found is None:
            own = [name for name, each in vars(module).items() if self._is_member(each) and not is_shipped(each)]
            raise PluginError(
                f"{module.__file__} has no class {plugin.attribute!r}. {suggest(plugin.attribute, own)}"
            )
        if not self._is_member(found):
            place = where(found) if isinstance(found, type) and not is_shipped(found) else module.__file__
            raise PluginError(
                f"{place}: {plugin.attribute} is no {self.noun}. "
                f"It must be a subclass of testbed.extend.{self.base.__name__}."
            )
        member: type[Base] = found
        return member

    def _is_member(self, value: object) -> bool:
        return isinstance(value, type) and issubclass(value, self.base)

    def _entry(self, name: str) -> str:
        from importlib.metadata import entry_points  # it is slow to import, and shipped names never need it

        entries = entry_points(group=f"testbed.{self.noun}s")
        targets = sorted({f"{entry.module}:{entry.attr or ''}" for entry in entries.select(name=name)})
        if not targets:
            known = suggest(name, {*self.shipped, *entries.names})
            raise InputError(f"unknown {self.noun} {name!r}. {known} Name your own as file.py:Class.")
        if len(targets) > 1:
            raise InputError(f"several packages register the {self.noun} {name!r}. Write {' or '.join(targets)}.")
        return targets[0]


# Loading


def load(plugin: Plugin) -> ModuleType:
    """The module of a plug-in. Each version of a file is a module of its own, so an edit needs no restart."""
    name = f"testbed_plugin_{version_of(plugin)}" if plugin.is_file else plugin.source
    with _LOADING:
        if name not in _LOADED or _LOADED[name].sha256 != plugin.sha256:
            files = verify(plugin)
            with blamed("loading it", *files):
                if plugin.is_file:
                    _execute(name, *files.popitem())
                else:
                    _import(plugin, min(files))
            _LOADED[name] = plugin
        return sys.modules[name]


def version_of(plugin: Plugin) -> str:
    """A short name for one version of one source."""
    return hashlib.sha256(os.fsencode(plugin.source + plugin.sha256)).hexdigest()[:12]


def verify(plugin: Plugin) -> dict[Path, bytes]:
    """Read a plug-in's source, and refuse it if it is not the one that was chosen."""
    files = _read(plugin.source)
    if (digest := _digest(files)) != plugin.sha256:
        raise PluginError(
            f"{plugin.source} has changed since the scenario was loaded: its SHA-256 began with "
            f"{plugin.sha256[:12]}, and now with {digest[:12]}. Restore it, or start again from the policy file."
        )
    return files


def plugin_of(module: str) -> Plugin | None:
    """The plug-in whose loading has brought in a user's module, if one has."""
    if (package := module.partition(".")[0]) == "testbed":
        return None
    beside = (plugin for name, plugin in _LOADED.items() if name.partition(".")[0] == package)
    return _LOADED.get(module) or next(beside, None)


def _import(plugin: Plugin, first_file: Path) -> None:
    if _IMPORTED.get(first_file, plugin.sha256) != plugin.sha256:
        raise PluginError(
            f"{plugin.source} has changed since this process imported it. Start Python again, or name the class by "
            "its file, which is read anew."
        )
    importlib.import_module(plugin.source)
    _IMPORTED[first_file] = plugin.sha256


def _execute(name: str, path: Path, source: bytes) -> None:
    """Run the very bytes that were hashed. Python's cache of byte code would miss an edit within one second."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def _read(source: str) -> dict[Path, bytes]:
    try:
        return {path: path.read_bytes() for path in ([Path(source)] if source.endswith(".py") else _files(source))}
    except OSError as error:
        raise PluginError(f"cannot read {error.filename}: {error.strerror}") from None


def _files(module: str) -> list[Path]:
    """The file of a module, or all files of its package, found without running any."""
    parts = module.split(".")
    if not all(part.isidentifier() for part in parts) or module == "__main__":
        raise PluginError(
            f"{module!r} is no module that other processes can import. Name a file, as file.py:Class."
        )
    for depth in range(1, len(parts) + 1):  # past any namespace packages, which have no code
        if (spec := importlib.util.find_spec(".".join(parts[:depth]))) is None:
            break
        if spec.origin and spec.has_location:
            path = Path(spec.origin)
            return sorted(path.parent.rglob("[!.]*.py")) if spec.submodule_search_locations else [path]
    raise PluginError(f"there is no module {module!r}. Install its package, or name a file, as file.py:Class.")


def _digest(files: Mapping[Path, bytes]) -> str:
    """For one file, this is what sha256sum prints."""
    digests = [hashlib.sha256(content).hexdigest() for content in files.values()]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def check_attributes(kind: type, base: type) -> None:
    """Refuse a class attribute that has not the type which the base declares, and a method that is missing."""
    for name, hint in typing.get_type_hints(base).items():
        if typing.get_origin(hint) is ClassVar and not name.startswith(("_", "model_")):
            try:
                TypeAdapter(typing.get_args(hint)[0]).validate_python(getattr(kind, name), strict=True)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Input ")
                raise PluginError(f"{where(kind)}: {name} {problem}, not {getattr(kind, name)!r:.60}") from None
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise PluginError(f"{where(kind)}: {kind.__name__} still needs {listed(missing)}")


# Blaming


def is_shipped(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "testbed"


def own_files(kind: type) -> list[Path]:
    """The files that define a class, and those of its bases, other than shipped ones and what those derive from."""
    ours = {base for each in kind.__mro__ if is_shipped(each) for base in each.__mro__}
    modules = (each.__module__ for each in kind.__mro__ if each is kind or each not in ours)
    return [Path(getattr(sys.modules.get(module), "__file__", None) or module) for module in modules]


def where(kind: type, method: str = "") -> str:
    """The file and line of a user's method, or of the class if it inherits that from a shipped one."""
    kind = vars(kind).get("__wrapped__", kind)  # a guard stands for the class that it guards
    owner = next((each for each in kind.__mro__ if method in vars(each)), kind)
    member: Any = vars(owner).get(method)
    code = getattr(getattr(member, "__func__", getattr(member, "fget", member)), "__code__", None)
    if code and not is_shipped(owner):
        return f"{code.co_filename}, line {code.co_firstlineno}"
    try:
        return f"{inspect.getfile(kind)}, line {inspect.getsourcelines(kind)[1]}"
    except (OSError, TypeError):  # it was typed at a prompt
        return str(kind.__qualname__)


@contextmanager
def blamed(doing: str, *files: Path) -> Iterator[None]:
    """Turn whatever these files raise into an error that names their last line in its traceback."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise fault(error, doing, *files) from error


def fault(error: BaseException, doing: str, *files: Path, fallback: str = "") -> PluginError:
    text = f"{'an error' if isinstance(error, InputError) else type(error).__name__}: {error}".removesuffix(": ")
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = f"an error in {'.'.join(map(str, (error.title, *first['loc'])))}: {first['msg']}"
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
        text = f"{type(error).__name__}: {error.msg}"
    own = [f"{name}, line {line}" for name, line in places if Path(name) in files]
    return PluginError(f"{own[-1] if own else fallback or files[0]}: {doing} raised {text}")


def blaming(kind: type, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with its errors blamed on the class that has it as the method `name`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except InputError:  # a refusal of the job, in the class's own words
            raise
        except Exception as error:
            raise fault(error, f"{kind.__name__}.{name}", *own_files(kind), fallback=where(kind, name)) from error

    return call
