"""Reading a stored document of any format version that has been released."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from branchwise.contract.json import load_json
from branchwise.contract.schema import Document, describe
from branchwise.errors import InputError, error_prefix

if TYPE_CHECKING:
    from branchwise.storage.location import Location

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes a document of one version, and returns it as the next version would have written it."""

_IF_NEWER = "If a newer Branchwise wrote it, upgrade."


@dataclass(frozen=True)
class StoredFormat:
    """One kind of stored document. To change it, append an upgrade, and add an archive to the tests."""

    name: str
    """What error messages call the document."""
    upgrades: Sequence[Upgrade] = ()
    """The upgrades in order. The first leads from version 1 to version 2."""
    version_key: str = "format_version"
    default_version: int | None = None
    """The version of a document that names none. People who type one may leave it out."""
    is_strict: bool = False
    """Whether an unknown key is refused, because ignoring it could change a model's answers."""

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    def readable_version(self, stored: object) -> int:
        """Returns the stored version as a number, or refuses one that this release does not know."""
        for version in range(1, self.version + 1):
            if str(stored) in (str(version), f"{version}.0"):
                return version
        known = "version 1" if self.version == 1 else f"versions 1 to {self.version}"
        raise InputError(
            f"{self.name} has format version {stored}, and this release reads {known}. {_IF_NEWER}"
        )

    def upgraded(self, document: Any) -> Any:
        """Returns the document as the current version would have written it."""
        fields = document if isinstance(document, dict) else {}
        version = self.readable_version(fields.get(self.version_key, self.default_version))
        for upgrade in self.upgrades[version - 1 :]:
            version += 1
            document = upgrade(document) | {self.version_key: version}
        return document

    def parse(self, kind: type[Document], document: Any) -> Document:
        # The version comes first, since a newer format may differ in any field.
        document = self.upgraded(document)
        try:
            return kind.model_validate(document, extra="forbid" if self.is_strict else None)
        except ValidationError as error:
            for fault in error.errors():
                if self.is_strict and fault["type"] == "extra_forbidden":
                    key = ".".join(map(str, fault["loc"]))
                    raise InputError(
                        f"{self.name} has the key {key!r}, which this release does not know. {_IF_NEWER}"
                    ) from None
            raise InputError(describe(error)) from None

    def loads(self, kind: type[Document], text: str | bytes) -> Document:
        return self.parse(kind, load_json(text))

    def read(self, kind: type[Document], file: "Path | Location") -> Document:
        with error_prefix(str(file)):
            return self.loads(kind, file.read_bytes())
