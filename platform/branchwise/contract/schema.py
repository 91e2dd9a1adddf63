"""What every pydantic schema here shares: kinds of value, strict sections and readable errors."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from branchwise.contract.patterns import check_pattern
from branchwise.errors import InputError, suggest

Document = TypeVar("Document", bound=BaseModel)

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
MAY_BE_ONE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
OneOrMore = Annotated[list[str], Field(min_length=1), MAY_BE_ONE]


def describe(error: ValidationError) -> str:
    """Returns one clause per fault, led by its field. The values are left out: they are users' data."""
    clauses = []
    for fault in error.errors():
        field = ".".join(str(part) for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        clauses.append(f"{field}: {message}" if field else message)
    return "; ".join(clauses)


def validated(kind: type[Document], document: Any) -> Document:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise ValueError(
            "use up to 100 ASCII letters, digits, dots, - and _, starting with a letter or digit"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]
Pattern = Annotated[str, AfterValidator(check_pattern)]


class Section(BaseModel):
    """A group of settings that people type. An unknown key is refused, with a suggestion."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    short_for: ClassVar[str | None] = None  # the key that bare text stands for

    @model_validator(mode="before")
    @classmethod
    def _knows_every_key(cls, document: Any) -> Any:
        document = cls.expand(document)
        if not isinstance(document, dict):
            return document
        for key in document:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return document

    @classmethod
    def expand(cls, document: Any) -> Any:
        """Returns the document in its long form. A section with another short form overrides this."""
        return {cls.short_for: document} if cls.short_for and isinstance(document, str) else document
