"""Rules of the source tree that import-linter cannot state."""

import ast
from collections import defaultdict

from pages import ROOT


def test_no_public_class_name_is_defined_twice():
    files = defaultdict(list)
    for path in ROOT.glob("*/branchwise*/**/*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(path.name)
    assert len(files) > 200
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
