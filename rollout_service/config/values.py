"""The types that settings are made of."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


class Section(BaseModel):
    """A part of the config. A key that it does not know is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ShortSection(Section):
    """A section that may be written as the value of its `main_key` alone."""

    main_key: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _written_out(cls, value: object) -> object:
        return {cls.main_key: value} if isinstance(value, str | Path) else value


def refuse_bool(value: object) -> object:
    """Refuses a boolean where a number is due, since Pydantic would read `true` as 1."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def import_path(name: str) -> str:
    """Returns a function's path as `where:name`, also from the `package.module.name` that slime and Miles write."""
    if ":" in name or "/" in name or name.endswith(".py"):
        return name
    return ":".join(name.rsplit(".", 1))


def _listed(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(value, str | dict | Path) else value


Number = Annotated[float, BeforeValidator(refuse_bool), Field(allow_inf_nan=False)]
Natural = Annotated[int, BeforeValidator(refuse_bool), Field(ge=0, lt=2**31)]  # token ids and versions are int32
Count = Annotated[Natural, Field(ge=1)]
Seconds = Annotated[Number, Field(gt=0)]
Listed = BeforeValidator(_listed)  # a list of one may be written without its brackets
