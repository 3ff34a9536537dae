"""The flags and the Python API. Additions pass; whatever is removed or changed fails."""

import inspect
import typing
from unittest import mock

import pydantic
import typer

import testbed
from tests.pinned.support import pinned, run

FROM_LIBRARIES = {*dir(pydantic.BaseModel), *dir(Exception), *dir(dict)}


def assert_kept(key, now):
    before = pinned("surface", key, now)
    assert {name: now.get(name) for name in before} == before


def flags(command, path):
    found, position = {path: "command"}, 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            position += 1
            names = [f"argument {position}"]
        else:
            names = [*parameter.opts, *parameter.secondary_opts]
        takes = "no value" if getattr(parameter, "is_flag", False) else "a value"
        repeats = ", repeats" * (parameter.multiple or parameter.nargs == -1)
        default = "required" if parameter.required else f"default {parameter.default!r}"
        found |= {f"{path} {name}": f"{takes}{repeats}, {default}" for name in names}
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found


def parameters(function, path):
    found = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {position}" * (each.kind <= each.POSITIONAL_OR_KEYWORD)
        default = "" if each.default is each.empty else f", default {each.default!r}"
        found[f"{path}({each.name})"] = f"{each.kind.name.lower()}{place}{default}"
    return found


def members(kind, path):
    fields = kind.__annotations__ if typing.is_typeddict(kind) else getattr(kind, "model_fields", {})
    own = {name for name in dir(kind) if not name.startswith("_")} - FROM_LIBRARIES
    found = {}
    for name in {*fields, *own}:
        if inspect.isroutine(member := getattr(kind, name, None)):
            found |= {f"{path}.{name}": "method"} | parameters(member, f"{path}.{name}")
        else:
            found[f"{path}.{name}"] = "attribute"
    if issubclass(kind, testbed.TestbedError):
        found[f"{path}.exit_status"] = f"attribute, {kind.exit_status}"
    return found


def test_every_flag_is_kept():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        run("")
    assert_kept("flags", flags(typer.main.get_command(call.call_args.args[0]), "testbed"))


def test_the_api_is_kept():
    found = {}
    for name in testbed.__all__:
        if inspect.isclass(exported := getattr(testbed, name)):
            found |= {name: "class"} | members(exported, name)
        else:
            found |= {name: "function"} | parameters(exported, name)
    assert_kept("api", found)
