import platform

import pytest

from branchwise import BranchwiseError
from branchwise_cli.main import branchwise


def test_another_system_is_refused_before_anything_starts(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(BranchwiseError, match="needs Linux, and this is Darwin"):
        branchwise(["serve", "models:/none/1"], standalone_mode=False)
