"""The files that make a checkpoint an MLflow model: MLmodel, and the environment in which it answers."""

import base64
import hashlib
import io
import platform
import shutil
import zipfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import yaml
from mlflow.models import Model

from branchwise import __version__
from branchwise.registry.signature import make_signature
from branchwise.storage.checksums import CONDA_ENV, MLMODEL, PYTHON_ENV, REQUIREMENTS, WHEELS

# What loading a version and answering import, which leaves out Ray and DeepSpeed.
PACKAGES = (
    "aiohttp",
    "huggingface-hub",
    "jinja2",
    "mlflow",
    "numba",
    "numpy",
    "pandas",
    "peft",
    "psutil",
    "pyarrow",
    "pydantic",
    "python-dateutil",
    "pyyaml",
    "regex",
    "safetensors",
    "scipy",
    "tokenizers",
    "torch",
    "tqdm",
    "transformers",
)


def write_mlmodel(checkpoint: Path, run_id: str, out: Path) -> None:
    """Writes the checkpoint's MLmodel and environment into `out`, in place of any that it inherited."""
    wheel_name, wheel = _build_wheel()
    shutil.rmtree(out / WHEELS, ignore_errors=True)
    (out / WHEELS).mkdir()
    (out / WHEELS / wheel_name).write_bytes(wheel)

    python = platform.python_version()
    requirements = [*_pin_packages(), f"{WHEELS}/{wheel_name}"]
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": requirements}]}
    flavor = {
        "loader_module": "branchwise.pyfunc",
        "python_version": python,
        "env": {"conda": CONDA_ENV, "virtualenv": PYTHON_ENV},
    }
    model = Model(run_id=run_id, flavors={"python_function": flavor}, signature=make_signature(checkpoint))
    texts = {
        MLMODEL: model.to_yaml(),
        REQUIREMENTS: "".join(f"{line}\n" for line in requirements),
        PYTHON_ENV: yaml.safe_dump({"python": python, "dependencies": [f"-r {REQUIREMENTS}"]}),
        CONDA_ENV: yaml.safe_dump({"name": "branchwise", **conda}),
    }
    for name, text in texts.items():
        (out / name).write_text(text, "utf-8")


@cache
def _pin_packages() -> list[str]:
    pins = []
    for name in PACKAGES:
        pin = name
        with suppress(metadata.PackageNotFoundError):  # a host's own build, as of torch, may have no record
            pin = f"{name}=={metadata.version(name).partition('+')[0]}"  # PyPI has no `2.13.0+cpu`
        pins.append(pin)
    return pins


@cache
def _build_wheel() -> tuple[str, bytes]:
    """Packs the library that is running, since no index has it. A build backend would need its checkout."""
    package = Path(__file__).parents[1]
    info = f"branchwise-{__version__}.dist-info"
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: branchwise\nVersion: {__version__}\n".encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = "".join(f"{name},sha256={_hash(content)},{len(content)}\n" for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    # MLflow reuses an environment whose requirements read the same, so the name must change with the code.
    build = hashlib.sha256(record.encode()).hexdigest()[:12]
    return f"branchwise-{__version__}-0{build}-py3-none-any.whl", wheel.getvalue()


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
