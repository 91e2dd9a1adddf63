"""The user's own modules that a piece of Python imports, found without running them."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_PRODUCT = ("branchwise", "branchwise_pipelines", "branchwise_serve", "branchwise_cli")


def _list_imports(code: bytes, package: str | None) -> Iterator[str]:
    """Yields every name that may be a module, also from imports inside functions."""
    with suppress(SyntaxError, ValueError):  # importing it reports that
        for node in ast.walk(ast.parse(code)):
            match node:
                case ast.Import(names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(module, names, level) if package or not level:
                    with suppress(ImportError):
                        base = importlib.util.resolve_name("." * level + (module or ""), package)
                        yield from (f"{base}.{alias.name}" for alias in names)
                case ast.Call(
                    ast.Attribute(attr="import_module") | ast.Name("import_module"),
                    [ast.Constant(str(name)), *_],
                ):
                    yield name


def _find_local_specs(name: str, folder: Path) -> Iterator[tuple[str, ModuleSpec]]:
    """Yields `a`, `a.b` and `a.b.c` for `a.b.c`, as far as they are modules of the user's own."""
    parts = name.split(".")
    if not parts[0] or parts[0] in (*_PRODUCT, "__main__"):
        return
    # The function may put its folder on the path only when it is called.
    spec = PathFinder.find_spec(parts[0], [*sys.path, str(folder)])
    if not spec and parts[0] not in sys.stdlib_module_names:
        with suppress(ValueError):
            spec = importlib.util.find_spec(parts[0])  # as an editable install is found
    for depth in range(1, len(parts) + 1):
        if not spec or any(Path(spec.origin or "").is_relative_to(folder) for folder in _INSTALLED):
            return
        yield ".".join(parts[:depth]), spec
        inside = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(parts[depth], inside) if depth < len(parts) else None


def find_local_modules(code: bytes, module: str | None, folder: Path) -> dict[str, bytes]:
    """Returns the code, by name, of `module` and what `code` imports, directly or not, unless installed."""
    found: dict[str, bytes] = {}
    pending = [*_list_imports(code, None), *filter(None, [module])]
    while pending:
        for name, spec in _find_local_specs(pending.pop(), folder):
            if name not in found and spec.origin and spec.has_location:
                found[name] = Path(spec.origin).read_bytes()
                is_package = spec.submodule_search_locations is not None
                pending += _list_imports(found[name], name if is_package else name.rpartition(".")[0])
    return found
