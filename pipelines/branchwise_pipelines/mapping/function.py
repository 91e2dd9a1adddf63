"""A source's own Python function, which takes a row's values and returns them changed, or None."""

from typing import Any

from branchwise.errors import InputError
from branchwise_pipelines.reading.row import plain
from branchwise_pipelines.user_function import UserFunction


class RowFunction(UserFunction):
    def __call__(self, values: dict[str, Any]) -> dict[str, Any] | None:
        result = self.call(values)
        if not isinstance(result, dict | None):
            raise InputError(f"{self.name}() returned a {type(result).__name__}. Return a dict, or None.")
        try:
            return plain(result)
        except InputError as error:
            raise InputError(f"{self.name}() returned {error}.") from None
