"""Settings that people type: YAML read as text, and sections that know their keys."""

import re
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, field_validator, model_validator

from branchwise.contract.content import MAX_DEPTH, Document, validated
from branchwise.errors import InputError, first_line, located, open_text, require_format, suggest
from branchwise.patterns import check_pattern

# In values and characters, all that a file's aliases may stand for.
MOST_ALIASED = 1_000_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise ValueError(
            "use up to 100 ASCII letters, digits, dots, - and _, starting with a letter or digit"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]
Pattern = Annotated[str, AfterValidator(check_pattern)]


def _require(holds: bool, problem: str, mark: Any) -> None:
    if not holds:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark, note="Write it more simply.")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, so options named `no`, `01` or `1.10` survive."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._open = self._aliased = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Measures each node as if its aliases were written out, since whatever reads it must walk them."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._open += 1
        _require(self._open <= MAX_DEPTH, _TOO_DEEP, mark)
        node = super().compose_node(parent, index)
        self._open -= 1
        if is_alias:
            _require(node in self._extents, "an alias is inside its own anchor", mark)
            self._aliased += self._extents[node][0]
            _require(self._aliased <= MOST_ALIASED, f"aliases repeat over {MOST_ALIASED:,} characters", mark)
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
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(
                        problem=problem, problem_mark=key.start_mark, note="Remove one."
                    )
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


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _knows_every_key(cls, document: Any) -> Any:
        document = cls._spelled_out(document)
        for key in document if isinstance(document, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return document

    @classmethod
    def _spelled_out(cls, document: Any) -> Any:
        """A section with a short form expands it here."""
        return document


class Versioned(Section):
    version: int = 1

    @field_validator("version")
    @classmethod
    def _is_readable(cls, version: int) -> int:
        require_format(version, 1, "the file")
        return version


def read_mapping(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        document = parse_yaml(file.read(), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no settings. Write them as `key: value`, one to a line.")
    return document


def read_settings(kind: type[Document], path: Path) -> Document:
    document = read_mapping(path)
    with located(str(path)):
        return validated(kind, document)
