"""The kinds of value that a recipe's parts share. Like the rest of the schema, it imports nothing heavy."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field


def _check_function(function: str) -> str:
    if not re.fullmatch(r"(.+\.py|\w[\w.]*):\w+", function):
        raise ValueError("write FILE.py:NAME or MODULE:NAME")
    return function


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
FunctionName = Annotated[str, AfterValidator(_check_function)]
OneOrMore = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
