"""The plug-ins of docs/extending.md and examples/, as files in a user's folder."""

import re
import shutil

from tests.support import ROOT

_GUIDE = (ROOT / "docs" / "extending.md").read_text()
SOURCES = dict(
    zip(("oldest", "express", "star"), re.findall(r"```python\n(.*?)```", _GUIDE, re.DOTALL), strict=True)
)
_POLICIES = re.findall(r"```toml\n(.*?)```", _GUIDE, re.DOTALL)
_ALL_OWN = 'scheduler = "front_first.py:FrontFirst"\nqueue = "oldest.py:Oldest"\nalgorithm = "star.py:Star"\n'


def write_plugins(folder):
    """Returns each policy's file by its name. The policy all-own has a plug-in of each kind."""
    for (name, source), policy in zip(SOURCES.items(), _POLICIES, strict=True):
        (folder / f"{name}.py").write_text(source)
        (folder / f"{name}.toml").write_text(policy)
    for path in (*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.toml")):
        shutil.copy(path, folder)
    (folder / "all-own.toml").write_text(_ALL_OWN)
    return {path.stem: path for path in folder.glob("*.toml")}
