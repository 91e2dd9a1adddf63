"""The ways to name a model. Only this module parses or spells them."""

import re
from dataclasses import dataclass
from typing import Self

from branchwise.errors import InputError

CHAMPION = "champion"

_REGISTERED = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>\d{1,9})|@(?P<alias>[\w-]+))")


@dataclass(frozen=True)
class FolderRef:
    """A checkpoint folder, by its path or its URI."""

    folder: str

    def __str__(self) -> str:
        return self.folder


@dataclass(frozen=True)
class BaseRef:
    """An untrained backbone, by its hub id or its folder."""

    backbone: str

    def __str__(self) -> str:
        return f"base:{self.backbone}"


@dataclass(frozen=True)
class ChatRef:
    """A stock chat model, by its hub id or its folder."""

    source: str

    def __str__(self) -> str:
        return f"chat:{self.source}"


@dataclass(frozen=True)
class HubRef:
    """A decision model in its publisher's own format, by its hub id or its folder."""

    source: str

    def __str__(self) -> str:
        return f"hub:{self.source}"


@dataclass(frozen=True)
class VersionRef:
    """A registered version, by its number."""

    name: str
    version: int

    def __str__(self) -> str:
        return f"models:/{self.name}/{self.version}"


@dataclass(frozen=True)
class AliasRef:
    """Whichever registered version holds an alias."""

    name: str
    alias: str

    def __str__(self) -> str:
        return f"models:/{self.name}@{self.alias}"


RegisteredRef = VersionRef | AliasRef
ImportedRef = ChatRef | HubRef
ModelRef = FolderRef | BaseRef | ImportedRef | RegisteredRef


def parse_ref(model: object) -> ModelRef:
    """Reads a MODEL argument, a path or a location. It touches neither disk nor registry."""
    text = str(model)
    for prefix, kind in (("base:", BaseRef), ("chat:", ChatRef), ("hub:", HubRef)):
        if text.startswith(prefix):
            return kind(text.removeprefix(prefix))
    if text.startswith("models:"):
        return parse_registered_ref(text)
    return FolderRef(text)


def parse_registered_ref(text: str) -> RegisteredRef:
    match = _REGISTERED.fullmatch(text)
    if not match:
        raise InputError(f"{text!r} names no version. Write models:/NAME/VERSION or models:/NAME@ALIAS.")
    if match["alias"]:
        return AliasRef(match["name"], match["alias"])
    return VersionRef(match["name"], int(match["version"]))


@dataclass(frozen=True)
class ModelName:
    """A registered model as a whole. People also write it with models:/, an alias or a version."""

    name: str
    alias: str | None
    has_version: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        path, _, alias = text.removeprefix("models:/").partition("@")
        name, slash, _ = path.partition("/")
        return cls(name, alias or None, bool(slash))
