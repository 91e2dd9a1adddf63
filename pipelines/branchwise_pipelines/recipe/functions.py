"""A Python function that a recipe names."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from branchwise.errors import InputError, suggest
from branchwise_pipelines.recipe.imports import find_local_modules


@dataclass(frozen=True)
class UserFunction:
    """A function in a user's file or module, in a form that can be sent to workers."""

    place: str
    name: str
    code: bytes
    """A file's code travels with the job, so that workers need no copy."""
    modules: tuple[tuple[str, str], ...] = ()
    """The name and digest of each module of the user's own that it runs."""

    @property
    def version(self) -> str:
        """Text that changes when the function's file does, or a local module that it imports."""
        return self.code.hex() + "".join(digest for name, digest in self.modules if name != self.place)

    @classmethod
    def named(cls, reference: str) -> Self:
        file_or_module, _, name = reference.rpartition(":")
        try:
            spec = None if file_or_module.endswith(".py") else importlib.util.find_spec(file_or_module)
            file = Path(spec.origin if spec and spec.origin else file_or_module)
            function = cls(file_or_module, name, file.read_bytes())
        except (ImportError, OSError):
            raise InputError(f"Cannot find {file_or_module}, for the function {name!r}.") from None
        for _ in range(2):  # since loading it may add to the path on which its imports are found
            found = find_local_modules(function.code, spec.name if spec else None, file.parent)
            digests = ((name, hashlib.sha256(code).hexdigest()) for name, code in sorted(found.items()))
            function = replace(function, modules=tuple(digests))
            _load(function)
        return function

    def call(self, *arguments: Any) -> Any:
        function = _load(self)
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                return function(*arguments)
        except Exception as error:
            raise InputError(f"{self.name}() raised {type(error).__name__}: {error}") from None


@cache
def _load(function: UserFunction) -> Callable[..., Any]:
    # A notebook or a worker may hold a module as it was before an edit.
    for name, _ in function.modules:
        sys.modules.pop(name, None)
    try:
        if function.place.endswith(".py"):
            module = ModuleType(f"recipe_function_{Path(function.place).stem}")
            module.__file__ = function.place
            sys.modules[module.__name__] = module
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
