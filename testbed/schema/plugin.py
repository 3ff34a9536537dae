"""What is stored of a user's own class: enough to find it again, to notice a change, and to report without it."""

from pydantic import Field, JsonValue

from testbed.core.record import Record


class Plugin(Record):
    """A queue, a scheduler or a collective algorithm from outside the package."""

    source: str
    """The absolute path of its file, or the name of its module."""
    attribute: str
    """The name of the class there."""
    sha256: str
    """The hash of its file. For a module in a package, it covers all the Python files of that package."""
    traits: dict[str, JsonValue] = Field(default_factory=dict, exclude_if=lambda traits: not traits)
    """The class attributes that a report needs, since reading a result never loads the class."""

    def __hash__(self) -> int:
        return hash((self.source, self.attribute, self.sha256))

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")
