"""The base of every typed record."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A record is immutable, and strict about keys, so that a typo is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
