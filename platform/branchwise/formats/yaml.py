"""Reading the YAML that people type: recipes, costs and policies."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml

from branchwise.contract.json import MAX_DEPTH
from branchwise.contract.schema import Document, Section, validated
from branchwise.errors import InputError, error_prefix, first_line
from branchwise.formats.versioned import StoredFormat, Upgrade
from branchwise.storage.text import open_text

# In values and characters, all that a file's aliases may stand for.
MAX_ALIASED = 1_000_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def _require(holds: bool, problem: str, mark: Any, mend: str = "Write it more simply.") -> None:
    if not holds:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark, note=mend)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, so options named `no`, `01` or `1.10` survive."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._open = 0
        self._aliased = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Measures each node as if its aliases were written out, since whatever reads it must walk them."""
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._open += 1
        _require(self._open <= MAX_DEPTH, _TOO_DEEP, mark)
        node = super().compose_node(parent, index)
        self._open -= 1
        if is_alias:
            _require(node in self._extents, "an alias is inside its own anchor", mark)
            self._aliased += self._extents[node][0]
            _require(self._aliased <= MAX_ALIASED, f"aliases repeat over {MAX_ALIASED:,} characters", mark)
        elif isinstance(node, yaml.ScalarNode):
            self._extents[node] = 1 + len(node.value), 1
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes, depths = zip((1, 0), *(self._extents[child] for child in children), strict=True)
            self._extents[node] = sum(sizes), 1 + max(depths)
        _require(self._extents[node][1] <= MAX_DEPTH, _TOO_DEEP, mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                problem = f"the key {key.value!r} appears twice"
                _require(key.value not in seen, problem, key.start_mark, "Remove one.")
                seen.add(key.value)
                key.tag = key.tag.replace(":null", ":str")
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|)$"), ["~", "n", ""])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def parse_yaml(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        mend = error.note or "Indent with spaces, and quote text that holds a colon or a #."
        raise InputError(f"{place}{line}: {error.problem}. {mend}") from None
    except (yaml.YAMLError, ValueError) as error:  # a tag such as !!int raises the second
        raise InputError(f"{place} is not YAML: {first_line(error)}.") from None


class Versioned(Section):
    """The top of a YAML file. One in an earlier format is upgraded as it is read."""

    stored_as: ClassVar[StoredFormat]

    version: int = 1
    """The file's format version."""

    @classmethod
    def expand(cls, document: Any) -> Any:
        return cls.stored_as.upgraded(document)


def yaml_format(name: str, upgrades: Sequence[Upgrade] = ()) -> StoredFormat:
    return StoredFormat(name, upgrades, version_key="version", default_version=1)


def read_mapping(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        document = parse_yaml(file.read(), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no settings. Write them as `key: value`, one to a line.")
    return document


def read_settings(kind: type[Document], path: Path) -> Document:
    document = read_mapping(path)
    with error_prefix(str(path)):
        return validated(kind, document)
