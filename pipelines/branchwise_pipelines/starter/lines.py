"""Lines of YAML, with a comment on what each assumes."""

import re
import sys
from typing import Any

import yaml


def as_yaml(value: Any) -> str:
    """On one line, and quoted unless it is a plain word, so that users' text stays text."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{as_yaml(key)}: {as_yaml(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return str(value)
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and value != "null":
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


def setting(indent: int, key: str, value: Any, assumed: str = "") -> str:
    return f"{' ' * indent}{as_yaml(key)}: {as_yaml(value)}" + (f"  # assumed: {assumed}" if assumed else "")
