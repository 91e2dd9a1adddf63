"""A function's version covers the user's own modules that it runs."""

import sys

import pytest

from branchwise_pipelines.recipe.functions import UserFunction
from shown import write_files

IMPORTS = {
    "at the top": "import own_rules\ndef mark(): return own_rules.MARK",
    "in the function": "def mark():\n    from own_rules import MARK\n    return MARK",
    "through a package": "from own_package import inner\ndef mark(): return inner.MARK",
    "through a bare folder": "import own_folder.inner as inner\ndef mark(): return inner.MARK",
    "by name": "import importlib\ndef mark(): return importlib.import_module('own_rules').MARK",
}


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize("is_a_file", [True, False])
@pytest.mark.parametrize("how", IMPORTS)
def test_editing_an_imported_module_changes_the_version_and_the_result(tmp_path, how, is_a_file):
    files = {
        "own_main.py": IMPORTS[how],
        "own_rules.py": "MARK = 'old'",
        "own_package/__init__.py": "",
        "own_package/inner.py": "from .deep import MARK",
        "own_package/deep.py": "from own_rules import MARK",
        "own_folder/inner.py": "from own_rules import MARK",
    }
    write_files(tmp_path, files)
    reference = f"{tmp_path}/own_main.py:mark" if is_a_file else "own_main:mark"
    before = UserFunction.named(reference)
    assert before.call() == "old"
    write_files(tmp_path, {"own_unused.py": "X = 1"})
    assert UserFunction.named(reference).version == before.version
    write_files(tmp_path, {"own_rules.py": "MARK = 'edited'"})
    after = UserFunction.named(reference)
    assert after.version != before.version and after.call() == "edited"


def test_installed_packages_leave_the_version_as_stored_jobs_have_it(tmp_path):
    code = "import json, sys, numpy.linalg, branchwise\ndef mark():\n    import absent\n"
    write_files(tmp_path, {"own_main.py": code})
    for reference in (f"{tmp_path}/own_main.py:mark", "own_main:mark"):
        assert UserFunction.named(reference).version == code.encode().hex()
