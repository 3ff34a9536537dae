"""Find a shipped policy, topology or scenario by name, or a user's by path."""

from pathlib import Path
from typing import Literal

from testbed.core.errors import InputError, suggest

Kind = Literal["policy", "topology", "scenario"]

_FOLDERS: dict[Kind, str] = {"policy": "policies", "topology": "topologies", "scenario": "scenarios"}
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has them inside the package, and a checkout beside it.
_ROOT = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent


def presets(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / _FOLDERS[kind]).glob("*.toml"))}


def locate(kind: Kind, name_or_path: str, base: Path = Path()) -> Path:
    """The file that a name stands for. A preset wins over a file, and relative paths start at `base`."""
    known = presets(kind)
    if name_or_path in known:
        return known[name_or_path]
    try:
        path = base / Path(name_or_path).expanduser()
        if path.is_file() or path.suffix or len(Path(name_or_path).parts) > 1:
            return path
    except (OSError, RuntimeError, ValueError):
        pass
    raise InputError(f"{name_or_path!r} is neither a {kind} preset nor a file. {suggest(name_or_path, known)}")
