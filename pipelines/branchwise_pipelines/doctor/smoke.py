"""A tiny run on a random backbone. It needs no hub and no data, and leaves nothing behind."""

import json
import logging
import random
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from branchwise.cluster.resources import Capacity
from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.errors import BranchwiseError
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.spec import EngineSettings
from branchwise.registry.runs import reported
from branchwise.registry.versions import Registry
from branchwise.storage import marks
from branchwise.storage.location import storage
from branchwise_pipelines.doctor import Finding
from branchwise_pipelines.doctor.checks import checked
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.run import run_recipe

# In probabilities. On a GPU, `auto` is bf16.
MAX_GAP = {"fp32": 1e-4, "auto": 0.03}
COLOURS = ["red", "green", "blue"]
QUESTIONS: dict[str, dict[str, Any]] = {
    "colour": {"type": "choice", "instructions": "Colour?", "criteria": dict.fromkeys(COLOURS)},
    "rank": {"type": "score", "instructions": "Rank?", "criteria": COLOURS},
    "red": {"type": "noul", "instructions": "Red?"},
}
REQUEST = {"model": "jev-latest", "state": "A red box. " * 20, "questions": QUESTIONS}

logger = logging.getLogger(__name__)


def _write_backbone(folder: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<spare>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    # As wide as most backbones' heads, since a GPU's kernels differ by it.
    config = LlamaConfig(
        vocab_size=264, head_dim=128, max_position_embeddings=1024, initializer_range=0.06, **shape
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def _records() -> Iterator[str]:
    rng = random.Random(0)
    for number in range(200):
        colour = rng.randrange(3)
        labels = {"colour": COLOURS[colour], "rank": colour, "red": colour == 0}
        questions = {name: question | {"label": labels[name]} for name, question in QUESTIONS.items()}
        yield json.dumps({"state": f"Box {number} is {COLOURS[colour]}.", "questions": questions}) + "\n"


@contextmanager
def registered() -> Iterator[str]:
    """Trains and registers a tiny model, and yields its URI. Needs a connection to Ray."""
    name = f"smoke-{uuid.uuid4().hex[:8]}"
    uploads = storage() / "uploads" / name
    registry = Registry()
    result = None
    try:
        with (uploads / "backbone").written() as folder:
            _write_backbone(folder)
        (uploads / "records.jsonl").write_bytes("".join(_records()).encode())
        workers = min(2, Capacity.of_cluster("training").workers(None).count)
        recipe = {
            "name": name,
            "backbone": str(uploads / "backbone"),
            "baseline": None,
            "data_root": str(uploads),
            "train": {"steps": 3, "batch_size": 8, "workers": workers, "validation_records": 8},
            "sources": [{"files": "records.jsonl"}],
        }
        logging.disable(logging.WARNING)  # that three steps teach it nothing
        try:
            result = run_recipe(Recipe.model_validate(recipe))
        finally:
            logging.disable(logging.NOTSET)
        yield result.model
    finally:
        with suppress(BranchwiseError), reported():
            uploads.remove()
            for folder_name in ("datasets", "checkpoints", "reports", "marks"):
                for entry in (storage() / folder_name).names():
                    if entry.startswith(name):
                        (storage() / folder_name / entry).remove()
            if result:
                (storage() / "runs" / result.run_id).remove()
                marks.remove(result.run_id, marks.registry_mark())
                registry.client.delete_registered_model(name)
            if experiment := registry.client.get_experiment_by_name(name):
                registry.client.delete_experiment(experiment.experiment_id)


def _gaps(model: ResolvedModel) -> tuple[str, dict[str, float]]:
    model = model.fetched_here()
    network = model.load("fp32")
    rendered = network.renderer.render(Request.model_validate(REQUEST))
    with torch.no_grad():
        expected = [row.double().softmax(-1) for row in network.reference_logits([rendered])]
    gaps = {}
    for precision in ("fp32", "auto"):
        engine = model.engine(EngineSettings(precision=precision))
        actual = [
            torch.as_tensor(row).cpu().double().softmax(-1)
            for _ in ("cold", "cached")
            for row in engine.logits([rendered])[0]
        ]
        row_gaps = [
            (row - reference).abs().max() for row, reference in zip(actual, expected * 2, strict=True)
        ]
        gaps[precision] = float(torch.stack(row_gaps).max())
    return network.compute.device_name(), gaps


def parity(model: ResolvedModel) -> str:
    """Compares the engine on a serving node's device with the plain reference on its CPU."""
    device, gaps = Capacity.of_cluster("serving").run(_gaps, model)
    detail = (
        f"On {device}, the gap to the reference is {gaps['fp32']:.1e} in fp32 and {gaps['auto']:.1e} in auto."
    )
    if not all(gaps[precision] <= max_gap for precision, max_gap in MAX_GAP.items()):
        mend = "Serve with --precision fp32." if gaps["fp32"] <= MAX_GAP["fp32"] else "Do not serve on it."
        raise BranchwiseError(f"{detail} That is too far. {mend}")
    return detail


def smoke_test(ask_endpoint: Callable[[str, dict[str, Any]], Response]) -> Iterator[Finding]:
    """Trains, registers and serves a tiny model. `ask_endpoint` serves a model, and sends it a request."""

    def served(uri: str) -> str:
        response = ask_endpoint(uri, REQUEST)
        if response.model != fetch_model(uri).name or response.answers.keys() != QUESTIONS.keys():
            raise BranchwiseError(f"Its answer was {response.model_dump()}. See Serve's logs.")
        return "It answered a Choice, a Score and a Noul."

    logger.info("Training, registering and serving a tiny model")
    with ExitStack() as stack:
        trained = checked("smoke", "train", lambda: stack.enter_context(registered()))
        yield trained
        if trained.passed:
            yield checked("smoke", "parity", lambda: parity(fetch_model(trained.detail)))
            yield checked("smoke", "serve", lambda: served(trained.detail))
