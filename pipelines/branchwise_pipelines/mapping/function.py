"""A source's own Python function, which takes a row's values and returns them changed, or None."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from branchwise.errors import InputError, suggest
from branchwise_pipelines.reading.row import plain


@dataclass(frozen=True)
class RowFunction:
    place: str
    name: str
    code: bytes
    """A file's code travels with the job, so that workers need no copy. It also tells when it changed."""

    @classmethod
    def named(cls, reference: str) -> Self:
        place, _, name = reference.rpartition(":")
        try:
            spec = None if place.endswith(".py") else importlib.util.find_spec(place)
            function = cls(place, name, Path(spec.origin if spec and spec.origin else place).read_bytes())
        except (ImportError, OSError):
            raise InputError(f"Cannot find {place}, for the function {name!r}.") from None
        _load(function)
        return function

    def __call__(self, values: dict[str, Any]) -> dict[str, Any] | None:
        function = _load(self)
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                result = function(values)
        except Exception as error:
            raise InputError(f"{self.name}() raised {type(error).__name__}: {error}") from None
        if not isinstance(result, dict | None):
            raise InputError(f"{self.name}() returned a {type(result).__name__}. Return a dict, or None.")
        return plain(result)


@cache
def _load(function: RowFunction) -> Callable[[dict[str, Any]], Any]:
    try:
        if function.place.endswith(".py"):
            module = ModuleType(f"recipe_function_{Path(function.place).stem}")
            module.__file__, sys.modules[module.__name__] = function.place, module
            exec(compile(function.code, function.place, "exec"), vars(module))
        else:
            module = importlib.import_module(function.place)
    except Exception as error:
        raise InputError(f"Loading {function.place} raised {type(error).__name__}: {error}") from None
    callables = {name: value for name, value in vars(module).items() if callable(value)}
    if function.name not in callables:
        raise InputError(
            f"{function.place} has no function {function.name!r}. {suggest(function.name, callables)}"
        )
    return callables[function.name]
