"""The ingest job: Ray Data reads, maps and checks every file, and writes one Parquet folder a split."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.dataset
import ray

from branchwise.datasets import MANIFEST, SPLITS, DatasetManifest, located, read_manifest
from branchwise.errors import InputError
from branchwise.home import home, staged
from branchwise.model.backbone import describe_backbone
from branchwise.model.render import Renderer
from branchwise.model.spec import ModelSpec, Readouts
from branchwise.model.tokens import TextEncoder
from branchwise_pipelines.ingest.records import SourceFile, assign_split, file_records, source_files
from branchwise_pipelines.recipe import Recipe, Splits

ROWS_A_BLOCK = 4096

logger = logging.getLogger(__name__)


def describe_model(recipe: Recipe) -> tuple[ModelSpec, TextEncoder]:
    return describe_backbone(
        recipe.backbone, Readouts(**recipe.readouts.model_dump()), recipe.schema_first_from
    )


def fingerprint(recipe: Recipe, spec: ModelSpec) -> str:
    settings = recipe.model_dump(include={"name", "sources", "splits"}) | {"spec": spec.model_dump()}
    digest = hashlib.sha256(json.dumps(settings).encode())
    for name in (name for source in recipe.sources for name in source.files.values()):
        with (recipe.data_root / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _read_files(
    batch: dict[str, Any], files: list[SourceFile], shares: Splits, spec: ModelSpec, encoder: TextEncoder
) -> Iterator[pyarrow.Table]:
    renderer = Renderer(encoder, spec)

    def rows(index: int) -> Iterator[dict[str, Any]]:
        file = files[index]
        for line, record in file_records(file):
            with located(f"{file.path}, line {line}"):
                tokens = renderer.render(record).usage_tokens
            # The record stays JSON text: as an Arrow struct its options would lose their order.
            yield {
                "split": assign_split(record, file, shares),
                "file": file.name,
                "file_index": index,
                "line": line,
                "tokens": tokens,
                "state_hash": record.state_hash(),
                "record": record.as_json(),
            }

    for index in batch["id"].tolist():
        pending = rows(index)
        while block := list(islice(pending, ROWS_A_BLOCK)):
            yield pyarrow.Table.from_pylist(block)


def ingest(recipe: Recipe, out: Path | None = None) -> tuple[Path, DatasetManifest]:
    """Needs a connection to Ray. An earlier data set at `out` is replaced; anything else there is refused."""
    spec, encoder = describe_model(recipe)
    digest = fingerprint(recipe, spec)
    folder = out.resolve() if out else home() / "datasets" / f"{recipe.name}-{digest}"
    if folder.exists() and (folder.is_file() or (any(folder.iterdir()) and not _is_only_a_dataset(folder))):
        raise InputError(f"{folder} holds something other than a data set. Choose a new or empty folder.")
    if not out and folder.exists():
        return folder, read_manifest(folder)

    logger.info(
        "Ingesting %s", ", ".join(name for source in recipe.sources for name in source.files.values())
    )
    _quieten_ray_data()
    gather = ray.remote(source_files)
    files = [file for group in ray.get([gather.remote(recipe, s) for s in recipe.sources]) for file in group]
    read = partial(_read_files, files=files, shares=recipe.splits, spec=spec, encoder=encoder)
    with staged(folder) as scratch:
        indices = ray.data.range(len(files), override_num_blocks=len(files))
        indices.map_batches(read, batch_size=None).write_parquet(str(scratch), partition_cols=["split"])
        counts = {}
        for split in SPLITS:
            (scratch / f"split={split}").mkdir(exist_ok=True)
            counts[split] = pyarrow.dataset.dataset(
                (scratch / f"split={split}").rename(scratch / split)
            ).count_rows()
        if not any(counts.values()):
            raise InputError(f"There are no rows in {', '.join(file.name for file in files)}.")
        manifest = DatasetManifest(fingerprint=digest, counts=counts)
        (scratch / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n")
        logger.info("Records: %s", ", ".join(f"{count:,} {split}" for split, count in counts.items()))
        shutil.rmtree(folder, ignore_errors=True)
    return folder, manifest


def _is_only_a_dataset(folder: Path) -> bool:
    return {path.name for path in folder.iterdir()} == {MANIFEST, *SPLITS}


def _quieten_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # Errors reach the caller as exceptions; Ray Data would also print each with a traceback.
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)
