"""What marks a folder as an ONNX export."""

from pathlib import Path

from pydantic import BaseModel

from branchwise.errors import InputError
from branchwise.formats.versioned import StoredFormat

ONNX_FORMAT = StoredFormat("the ONNX export", is_strict=True)
ONNX_EXPORT = "onnx.json"


class OnnxExport(BaseModel):
    """The contents of onnx.json."""

    format_version: int = ONNX_FORMAT.version
    model: str
    """The URI of the model that was exported."""
    name: str
    """What responses call it."""


def refuse_onnx(folder: Path) -> None:
    if (folder / ONNX_EXPORT).is_file():
        raise InputError(
            f"{folder} is an ONNX export, which only `Decider` and `decide` read, from a local folder. Give "
            f"the model that it was made from, {ONNX_FORMAT.read(OnnxExport, folder / ONNX_EXPORT).model}."
        )
