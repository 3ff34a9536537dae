"""testbed list"""

import json
from typing import Annotated

import typer

from testbed.cli.console import show, show_table
from testbed.scenario.policies import load_policy
from testbed.scenario.presets import Kind, presets
from testbed.scenario.source import Source
from testbed.schema.workload import BUILTIN_MODELS
from testbed.workloads.builtin import BUILTINS
from testbed.workloads.split.sizing import TRANSFORMERS, describe_transformer, size_transformer


def list_presets(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False) -> None:
    """Show the built-in workloads, models, policies, topologies and scenarios."""
    policies = [load_policy(path) for path in presets("policy").values()]
    groups = {
        "workloads": [{"name": name, "description": model.description} for name, model in BUILTINS.items()],
        "transformers": [
            {"name": name, "description": describe_transformer(size_transformer(name, {}))} for name in TRANSFORMERS
        ],
        "models": [{"name": name, "description": text} for name, text in BUILTIN_MODELS.items()],
        "policies": [
            {
                "name": policy.name,
                "role": policy.role,
                "knows": ", ".join(policy.knows) or "nothing",
                "description": policy.description,
            }
            for policy in policies
        ],
        "topologies": _described("topology"),
        "scenarios": _described("scenario"),
    }
    if as_json:
        print(json.dumps(groups, indent=1))
        return
    for title, rows in groups.items():
        show_table([title, *list(rows[0])[1:]], [list(row.values()) for row in rows])
        show()
    show("The built-in workloads have exact sizes, and compute times that are estimated from FLOPs.")
    show("The transformers are workloads too, which --parallel can split in any way.")
    show("The models are for --train and for `testbed profile`.")


def _described(kind: Kind) -> list[dict[str, str]]:
    return [
        {"name": name, "description": Source.read(path).data["description"]} for name, path in presets(kind).items()
    ]
