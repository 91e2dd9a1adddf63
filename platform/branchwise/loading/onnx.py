"""Opening an ONNX export, as a model whose engine needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.ref import FolderRef
from branchwise.errors import InputError
from branchwise.formats.manifest import CHECKPOINT_FORMAT, MANIFEST, Manifest
from branchwise.formats.onnx_export import ONNX_EXPORT, ONNX_FORMAT, OnnxExport
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import Engine
from branchwise.model.onnx.engine import OnnxEngine
from branchwise.model.spec import DEFAULT_ENGINE, EngineSettings
from branchwise.storage import checksums


@dataclass(frozen=True)
class OnnxModel(ResolvedModel):
    """An ONNX export. It has a checkpoint's manifest, tokenizer, guard and words, and graphs for the rest."""

    def engine(self, settings: EngineSettings = DEFAULT_ENGINE) -> Engine:
        assert self.checkpoint
        own = self.manifest.precision or "fp32"
        precision = own if settings.precision == "auto" else settings.precision
        if precision not in ("fp32", own):
            has = "fp32" if own == "fp32" else f"{own} and fp32"
            raise InputError(f"{self.uri} is an ONNX export in {has}, and cannot run in {precision}.")
        self.warn_if_overridden(precision)
        _ = self.tier  # so that the folder may go once the model is loaded
        tokenizer = self.checkpoint.tokenizer()
        return OnnxEngine(self.checkpoint.folder, self.manifest.spec, tokenizer, precision == "int8")


def open_onnx(folder: Path) -> OnnxModel:
    if not (folder / ONNX_EXPORT).is_file():
        raise InputError(f"{folder} is damaged: {ONNX_EXPORT} is missing. Copy it again from its source.")
    export = ONNX_FORMAT.read(OnnxExport, folder / ONNX_EXPORT)
    # Other files may lie beside it, as in the folder of a deployed function.
    checksums.verify(folder, str(folder), allows_others=True)
    manifest = CHECKPOINT_FORMAT.read(Manifest, folder / MANIFEST)
    return OnnxModel(FolderRef(str(folder)), export.name, manifest, Checkpoint(folder))
