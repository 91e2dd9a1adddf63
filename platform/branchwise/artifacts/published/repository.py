"""A published checkpoint's files, in a folder or on the hub. They are read as data, and never run."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from branchwise.artifacts import backbones, hub, snapshots
from branchwise.contract.json import load_json
from branchwise.contract.schema import Document, validated
from branchwise.errors import InputError, error_prefix, first_line
from branchwise.model.spec import Backbone
from branchwise.storage.location import Location, is_uri

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Repository:
    """A folder on this machine, or a commit on the hub whose files are fetched as they are asked for."""

    source: Backbone
    folder: Path | None
    subfolder: str = ""
    copies_its_base: bool = False
    """Whether the backbone that it names is put in the storage, as a snapshot."""

    @classmethod
    def open(cls, name: str, marker_files: Sequence[str], to_copy: bool = False) -> tuple[Self, str | None]:
        """Opens a folder or OWNER/NAME[/SUBFOLDER][@REVISION], and returns the first file that it has.

        A snapshot comes before the hub, unless it is opened `to_copy` it into one.
        """
        if backbones.is_folder(name):
            folder = Location.at(name).download()
            marker = next((file for file in marker_files if (folder / file).is_file()), None)
            return cls(backbones.pin(name), folder), marker
        path, _, revision = name.partition("@")
        parts = path.split("/")
        asked = Backbone(name="/".join(parts[:2]), revision=revision or None)
        subfolder = "/".join(parts[2:])
        names = {str(PurePosixPath(subfolder, file)): file for file in marker_files}
        stored = Backbone(name=asked.name, revision=snapshots.find_commit(asked.name, asked.revision))
        if not to_copy and (copy := snapshots.find_copy_with_any(stored, names)):
            for path, file in names.items():
                if (copy / path).is_file():
                    return cls(stored, copy, subfolder), file
        found = hub.fetch_first(asked, list(names))
        if not found:
            return cls(asked, None, subfolder), None
        file, commit = found
        return cls(Backbone(name=asked.name, revision=commit), None, subfolder, to_copy), names[file]

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.source.name, self.subfolder.replace("/", "-")]))

    @property
    def pinned(self) -> str:
        path = "/".join(filter(None, [self.source.name, self.subfolder]))
        return "@".join(filter(None, [path, self.source.revision]))

    def file(self, name: str) -> Path | None:
        path = PurePosixPath(self.subfolder, name)
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"it names the file {name!r}, which is outside it.")
        if self.folder is None:
            return hub.fetch_file(self.source, str(path))
        return self.folder / path if (self.folder / path).is_file() else None

    def required(self, name: str) -> Path:
        if path := self.file(name):
            return path
        raise InputError(f"{name} is missing.")

    def settings(self, name: str, kind: type[Document]) -> Document:
        content = self.required(name).read_bytes()
        with error_prefix(name):
            return validated(kind, load_json(content))

    def pickled(self, name: str, kind: type[Document]) -> Document:
        """Reads a torch pickle, if it holds nothing but tensors and plain values."""
        import torch

        path = self.required(name)
        with error_prefix(name):
            try:
                content = torch.load(path, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, EOFError, KeyError, OSError, RuntimeError):
                raise InputError(
                    "it is damaged, or holds more than weights, and so could run code."
                ) from None
            return validated(kind, content)

    def tensors(self, name: str) -> Iterator[tuple[str, "Tensor"]]:
        try:
            with safe_open(self.required(name), "pt") as file:
                for key in file.offset_keys():
                    yield key, file.get_tensor(key)
        except SafetensorError as error:
            raise InputError(f"{name} is damaged: {first_line(error)}") from None

    def weights(self) -> Iterator[tuple[str, "Tensor"]]:
        """Yields the tensors of a whole model, which may be in shards."""
        index = self.file(SAFE_WEIGHTS_INDEX_NAME)
        try:
            names = sorted(set(load_json(index.read_bytes())["weight_map"].values())) if index else None
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{SAFE_WEIGHTS_INDEX_NAME} is damaged.") from None
        for name in names or [SAFE_WEIGHTS_NAME]:
            yield from self.tensors(name)

    def tokenizer(self, subfolder: str = "") -> Any:
        found = [self.file(str(PurePosixPath(subfolder, name))) for name in hub.TOKENIZER_FILES]
        folder = next((path.parent for path in found if path), None)
        if not (folder and hub.has_vocabulary(folder)):
            raise InputError("its tokenizer is missing.")
        return backbones.read_tokenizer(folder, self.source)

    def base(self, name: str, revision: str | None) -> Backbone:
        """Returns the backbone that it names. One from the hub may name only another one there."""
        is_elsewhere = is_uri(name) or Path(name).is_absolute() or name.startswith((".", "~"))
        if is_elsewhere and self.source.revision:
            raise InputError(f"its base, {name!r}, is on its publisher's machine and not on the hub.")
        name = f"{name}@{revision}" if revision and not is_elsewhere else name
        return backbones.snapshot(name)[0] if self.copies_its_base else backbones.pin(name)
