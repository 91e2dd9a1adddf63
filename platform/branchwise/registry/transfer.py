"""Moving a version between registries, by way of a folder."""

import json
import logging
import shutil
from pathlib import Path

from pydantic import BaseModel

from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.errors import InputError
from branchwise.formats.manifest import MANIFEST
from branchwise.formats.versioned import StoredFormat
from branchwise.registry.versions import REPORT, VALIDATION, Registry, Version
from branchwise.storage import checksums
from branchwise.storage.scratch import staged

EXPORT_FORMAT = StoredFormat("the export")
EXPORT = "export.json"

logger = logging.getLogger(__name__)


class Export(BaseModel):
    """The contents of export.json: which version was exported, and its metrics."""

    format_version: int = EXPORT_FORMAT.version
    model: str
    metrics: dict[str, float]


def export_version(registry: Registry, uri: str, out: Path, with_records: bool) -> Version:
    version = registry.resolve(uri)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder.")
    with staged(out) as scratch:
        shutil.copytree(registry.fetch(version), scratch / "checkpoint")
        if version.digest:
            checksums.verify(scratch / "checkpoint", f"The local copy of {version.uri}", version.digest)
        if with_records:
            for name, text in registry.evidence(version).items():
                (scratch / name).write_text(text, "utf-8")
        export = Export(model=version.uri, metrics=version.metrics)
        (scratch / EXPORT).write_text(export.model_dump_json(indent=2))
        (scratch / checksums.FILE).write_text(json.dumps(checksums.of(scratch), indent=2))
    return version


def _keep_or_mend(registry: Registry, version: Version, checkpoint: Path, sums: dict[str, str]) -> None:
    try:
        registry.verify(version)
        logger.info("The registry has it already.")
    except InputError:
        registry.store(checkpoint, sums, registry.run_of(version))
        registry.verify(version)
        logger.info("The registry had a damaged copy of it, which is now mended.")


def import_version(registry: Registry, folder: Path, origin: str | None = None) -> Version:
    """Registers an export or a checkpoint folder. Files that are registered already make no new version."""
    if links := [path for path in folder.rglob("*") if path.is_symlink()]:
        raise InputError(f"{links[0]} is a link, and may lead out of the folder. Copy the file in its place.")
    if (folder / MANIFEST).is_file():
        if (folder / checksums.FILE).exists():
            checksums.verify(folder, str(folder))
        checkpoint = folder
        export = Export(model=str(folder), metrics={})
        evidence = {}
    elif (folder / EXPORT).is_file():
        export = EXPORT_FORMAT.read(Export, folder / EXPORT)
        checksums.verify(folder, str(folder))
        checkpoint = folder / "checkpoint"
        paths = (folder / VALIDATION, folder / REPORT)
        evidence = {path.name: path.read_text("utf-8") for path in paths if path.is_file()}
    else:
        raise InputError(f"{folder} is neither an export nor a checkpoint: it has no {EXPORT} or {MANIFEST}.")

    manifest = Checkpoint(checkpoint).check_files()
    sums = checksums.of(checkpoint)
    digest = checksums.digest(sums)
    for version in registry.versions():
        if version.digest == digest:
            _keep_or_mend(registry, version, checkpoint, sums)
            for name in evidence.keys() - registry.evidence(version).keys():
                registry.run_of(version).log_text(evidence[name], name)
            return version
    backbone = manifest.spec.backbone.name
    if not manifest.has_full_weights and Path(backbone).is_absolute():
        logger.warning("Warning: wherever it is used, its backbone must be at %s.", backbone)
    with registry.run(manifest.name, about=f"imported from {origin or export.model}") as run:
        run.log_document(export.model_dump(), EXPORT)
        run.log_metrics(export.metrics)
        return registry.register(checkpoint, run, export.metrics, evidence)
