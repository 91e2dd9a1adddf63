"""Keeping erased requests out of a run whose data sets were made before the erasure."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow.parquet

from branchwise.artifacts.dataset import Dataset
from branchwise.artifacts.erasures import Erasures
from branchwise.errors import InputError
from branchwise.formats.dataset import DATASET_MANIFEST, SPLITS, DatasetManifest
from branchwise.storage import checksums, marks
from branchwise.storage.location import Location, storage
from branchwise_pipelines.train.run_folder import RunFolder, Setup

logger = logging.getLogger(__name__)


def drop_erased(folders: Sequence[Location], name: str) -> list[Location]:
    """Returns the data sets to replay. A copy of its other training records stands in for one with any."""
    erasures = Erasures.load()
    kept = []
    for folder in folders:
        dataset = Dataset(folder)
        rows = dataset.find_erased("train", erasures)
        if rows:
            logger.warning(
                "Warning: records of erased requests in %s are not replayed: %d.", folder, len(rows)
            )
        if len(rows) < dataset.manifest().counts["train"]:
            kept.append(_copy_kept_rows(dataset, rows, name) if rows else folder)
    if not kept:
        raise InputError("Every record that would be replayed is of an erased request. Set replay=0.")
    return kept


def _copy_kept_rows(dataset: Dataset, rows: Sequence[int], name: str) -> Location:
    fingerprint = checksums.digest({dataset.manifest().fingerprint: str(rows)})[:16]
    folder = storage() / "datasets" / f"{name}-{fingerprint}"
    if not folder.is_whole():
        table = dataset.download().table("train")
        table = table.take(np.delete(np.arange(len(table)), rows))
        counts = dict.fromkeys(SPLITS, 0) | {"train": len(table)}
        with folder.written() as scratch:
            (scratch / "train").mkdir()
            pyarrow.parquet.write_table(table, scratch / "train" / "part.parquet")
            manifest = DatasetManifest.model_validate({"fingerprint": fingerprint, "counts": counts})
            (scratch / DATASET_MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    marks.add(folder.name, marks.registry_mark(), marks.INGESTED)
    return folder


def check_none_erased(setup: Setup) -> None:
    """Refuses to train on with erased requests. Leaving them out would change the steps already taken."""
    erasures = Erasures.load()
    parts = [*((setup.dataset, split) for split in SPLITS), *((old, SPLITS[0]) for old in setup.replayed)]
    erased = sum(len(Dataset.at(folder).find_erased(split, erasures)) for folder, split in parts)
    if not erased:
        return
    fault = f"run's data holds records of requests that have since been erased: {erased:,}."
    run = RunFolder(storage() / "runs" / str(setup.manifest.lineage.run_id))
    if not (run.checkpoint(setup.manifest.name).is_whole() or run.extras.is_whole()):
        raise InputError(f"The {fault} Start a new run, which leaves them out.")
    logger.warning("Warning: the %s It has already trained. A new run would leave them out.", fault)
