"""What every pydantic schema here shares: kinds of value, strict sections and readable errors."""

import re
from collections.abc import Sequence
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
from pydantic_core import ErrorDetails

from branchwise.contract.patterns import check_pattern
from branchwise.contract.requests import TYPES
from branchwise.errors import InputError, suggest

Document = TypeVar("Document", bound=BaseModel)

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
MAY_BE_ONE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
OneOrMore = Annotated[list[str], Field(min_length=1), MAY_BE_ONE]

# By the first word of pydantic's type of error, as in `int_type` and `int_parsing`.
_KINDS = {
    "bool": "true or false",
    "dict": "an object",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "an object",
    "string": "a string",
    "tuple": "a list",
}
# What pydantic puts in a path for each member of a union, and nobody has typed.
_UNION_MEMBER = re.compile(r"(function-\w+|list|dict|tuple|literal|union)\[.*\]|constrained-\w+")


def _describe_length(limits: dict[str, Any], unit: str) -> str:
    if limits.get("min_length") == 1:
        return "must not be empty"
    bound = (
        f"at least {limits['min_length']:,}"
        if "min_length" in limits
        else f"at most {limits['max_length']:,}"
    )
    actual = limits.get("actual_length")
    return f"must have {bound} {unit}" + ("" if actual is None else f", not {actual:,}")


def describe_fault(fault: ErrorDetails) -> str:
    """Returns what is wrong with a field, in words that need no knowledge of pydantic or Python."""
    kind, context = fault["type"], fault.get("ctx", {})
    expected = _KINDS.get(kind.partition("_")[0])
    if kind.endswith(("too_short", "too_long")):
        message = _describe_length(context, "characters" if kind.startswith("string") else "items")
    elif kind == "union_tag_invalid":
        message = f"its {context['discriminator']} must be one of {context['expected_tags']}"
    elif kind == "union_tag_not_found":
        message = f"needs a {context['discriminator']}"
    elif kind == "extra_forbidden":
        message = "is not a known field"
    elif expected and re.match(r"Input should be an? (valid|dictionary)", fault["msg"]):
        message = f"must be {expected}"
    else:
        message = re.sub(r"^(Input|String) should", "must", fault["msg"].removeprefix("Value error, "))
    return f"a key {message}" if fault["loc"][-1:] == ("[key]",) else message


def _name_field(path: Sequence[str | int]) -> str:
    parts = [str(part) for part in (path[:-2] if path[-1:] == ("[key]",) else path)]
    return ".".join(
        part
        for index, part in enumerate(parts)
        if not (
            _UNION_MEMBER.fullmatch(part) or (part in TYPES and index > 1 and parts[index - 2] == "questions")
        )
    )


def describe(error: ValidationError) -> str:
    """Returns one clause per fault, led by its field. The values are left out: they are users' data."""
    clauses = []
    for fault in error.errors():
        field, message = _name_field(fault["loc"]), describe_fault(fault)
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
