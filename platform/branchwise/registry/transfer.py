"""Moving a version between registries, by way of a folder."""

import logging
from pathlib import Path

from pydantic import BaseModel

from branchwise.artifacts.checkpoint import NGRAMS, TOPICS, Checkpoint
from branchwise.errors import InputError, error_prefix
from branchwise.formats.manifest import MANIFEST
from branchwise.formats.versioned import StoredFormat
from branchwise.registry.mlmodel import write_mlmodel
from branchwise.registry.versions import REPORT, VALIDATION, Registry, Version
from branchwise.storage import checksums
from branchwise.storage.copies import copy_tree
from branchwise.storage.scratch import staged_in_empty

EXPORT_FORMAT = StoredFormat("the export")
EXPORT = "export.json"
NO_RECORDS = (
    "To put it through the gate, give --data, or export it with `branchwise models export --records` and "
    "import that."
)

logger = logging.getLogger(__name__)


class Export(BaseModel):
    """The contents of export.json: which version was exported, and its metrics."""

    format_version: int = EXPORT_FORMAT.version
    model: str
    metrics: dict[str, float]


def export_version(registry: Registry, uri: str, out: Path, with_records: bool) -> Version:
    version = registry.resolve(uri)
    with staged_in_empty(out) as scratch:
        copy_tree(registry.fetch(version), scratch / "checkpoint")
        if version.digest:
            checksums.verify(scratch / "checkpoint", f"The local copy of {version.uri}", version.digest)
        if not (scratch / "checkpoint" / checksums.REQUIREMENTS).is_file():  # it was registered without one
            write_mlmodel(scratch / "checkpoint", version.run_id, scratch / "checkpoint")
        if with_records:
            for name, text in registry.evidence(version).items():
                (scratch / name).write_text(text, "utf-8")
        export = Export(model=version.uri, metrics=version.metrics)
        (scratch / EXPORT).write_text(export.model_dump_json(indent=2))
        checksums.write(scratch, checksums.hash_folder(scratch))
    return version


def _keep_or_mend(registry: Registry, version: Version, checkpoint: Path, sums: dict[str, str]) -> None:
    try:
        registry.verify(version)
        logger.info("The registry has it already.")
    except InputError:
        registry.store(checkpoint, sums, registry.get_run(version))
        registry.verify(version)
        logger.info("The registry had a damaged copy of it, which is now mended.")


def _compare_with_its_version(
    checkpoint: Path, sums: dict[str, str], version: Version, registered: dict[str, str]
) -> None:
    """Refuses a run's folder, even one without checksums, whose weights are not those that it registered."""
    is_the_runs = checkpoint.resolve().name.endswith(version.run_id)
    if is_the_runs or sums[MANIFEST] == registered.get(MANIFEST):
        names = registered.keys() - {MANIFEST, NGRAMS, TOPICS}  # which calibrating in place changes
        with error_prefix(f"{checkpoint}, the checkpoint of {version.uri}, is damaged"):
            checksums.compare(
                {name: registered[name] for name in names}, {name: sums[name] for name in names & sums.keys()}
            )


def import_version(registry: Registry, folder: Path, origin: str | None = None) -> Version:
    """Registers an export or a checkpoint folder. Files that are registered already make no new version."""
    if links := [path for path in folder.rglob("*") if path.is_symlink()]:
        raise InputError(f"{links[0]} is a link, and may lead out of the folder. Copy the file in its place.")
    if (folder / MANIFEST).is_file():
        checkpoint = folder
        export = Export(model=str(folder), metrics={})
        evidence = {}
    elif (folder / EXPORT).is_file():
        export = EXPORT_FORMAT.read(Export, folder / EXPORT)
        checksums.verify(folder, str(folder))
        checkpoint = folder / "checkpoint"
        paths = (folder / VALIDATION, folder / REPORT)
        evidence = {path.name: path.read_text("utf-8") for path in paths if path.is_file()}
        if VALIDATION not in evidence:
            logger.info("The export has no validation records. %s", NO_RECORDS)
    else:
        raise InputError(f"{folder} is neither an export nor a checkpoint: it has no {EXPORT} or {MANIFEST}.")

    sums = checksums.checked(checkpoint, str(checkpoint))
    manifest = Checkpoint(checkpoint).check_files()
    digest = checksums.digest(sums)
    versions = registry.versions()
    for version in versions:
        if version.digest == digest:
            _keep_or_mend(registry, version, checkpoint, sums)
            for name in evidence.keys() - registry.evidence(version).keys():
                registry.get_run(version).log_text(evidence[name], name)
            return version
    for version in versions:
        if version.run_id == manifest.lineage.run_id:
            _compare_with_its_version(checkpoint, sums, version, registry.stored_sums(version))
    backbone = manifest.spec.backbone.name
    if not manifest.has_full_weights and Path(backbone).is_absolute():
        logger.warning("Warning: wherever it is used, its backbone must be at %s.", backbone)
    with registry.run(manifest.name, about=f"imported from {origin or export.model}") as run:
        run.log_document(export.model_dump(), EXPORT)
        run.log_metrics(export.metrics)
        return registry.register(checkpoint, run, export.metrics, evidence)
