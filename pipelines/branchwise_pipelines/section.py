"""What every part of a recipe shares. Like the rest of the schema, it imports nothing heavy."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from branchwise.errors import suggest


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise ValueError(
            "use up to 100 ASCII letters, digits, dots, - and _, starting with a letter or digit"
        )
    return name


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


def _check_function(function: str) -> str:
    if not re.fullmatch(r"(.+\.py|\w[\w.]*):\w+", function):
        raise ValueError("write FILE.py:NAME or MODULE:NAME")
    return function


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, AfterValidator(_check_name)]
Pattern = Annotated[str, AfterValidator(_check_pattern)]
FunctionName = Annotated[str, AfterValidator(_check_function)]
OneOrMore = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _knows_every_key(cls, document: Any) -> Any:
        document = cls._spelled_out(document)
        for key in document if isinstance(document, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return document

    @classmethod
    def _spelled_out(cls, document: Any) -> Any:
        """A section with a short form expands it here."""
        return document
