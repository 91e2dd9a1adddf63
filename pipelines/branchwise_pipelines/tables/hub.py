"""Hugging Face data sets, by name or as a local folder, streamed by their own library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from branchwise.errors import InputError, suggest
from branchwise.formats.dataset import Split
from branchwise.rows.row import Row, Wanted, typed_row
from branchwise.rows.source import Source

_USUAL_SPLITS: tuple[Split, ...] = ("train", "validation", "test")


@contextmanager
def _library(name: str) -> Iterator[Any]:
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets

    datasets.disable_progress_bars()
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # each of its file formats and transports raises its own kinds
        raise InputError(f"Cannot read the data set {name!r}: {error}") from None


@dataclass(frozen=True)
class HubSplit:
    name: str
    dataset: str
    subset: str | None
    split: str
    origin: str

    def version(self) -> str:
        return self.origin

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        with _library(self.name) as datasets:
            stream = datasets.load_dataset(self.dataset, self.subset, split=self.split, streaming=True)
            features = stream.features or {}
            if features:
                stream = stream.select_columns(wanted.select(list(features)))
            classes = {
                column: feature.names
                for column, feature in features.items()
                if isinstance(feature, datasets.ClassLabel)
            }
            for number, values in enumerate(stream, start=1):
                # A class is stored as its position, and as -1 where the label is withheld.
                for column in classes.keys() & values.keys():
                    position = values[column]
                    values[column] = None if position in (None, -1) else classes[column][position]
                yield typed_row(number, values, wanted)


def hub_splits(source: Source, data_root: str) -> list[tuple[Split, HubSplit]]:
    assert source.dataset
    folder = Path(data_root, Path(source.dataset).expanduser())
    dataset = str(folder) if folder.is_dir() else source.dataset
    with _library(source.dataset) as datasets:
        files = datasets.load_dataset_builder(dataset, source.subset).config.data_files
    usual = [split for split in _USUAL_SPLITS if split in files] or ["train"]
    chosen = source.files or {split: [split] for split in usual}
    splits = []
    for split, names in chosen.items():
        for name in names:
            if name not in files:
                raise InputError(f"{source.dataset} has no split {name!r}. {suggest(name, map(str, files))}")
            # On the hub, each file's commit; on disk, its modification time.
            origin = repr((list(files[name]), files[name].origin_metadata))
            part = HubSplit(f"{source.dataset}[{name}]", dataset, source.subset, name, origin)
            splits.append((split, part))
    return splits
