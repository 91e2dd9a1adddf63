"""Exporting a model for the small runtime."""

import logging
import shutil
from pathlib import Path

import numpy as np

from branchwise.artifacts.checkpoint import NGRAMS, RECIPE, TOKENIZER, TOPICS, WORDS
from branchwise.contract.requests import Choice
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.onnx_export import ONNX_EXPORT, OnnxExport
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.family import get_traits
from branchwise.model.filler import draw_sentences
from branchwise.model.network import Network
from branchwise.model.onnx.engine import OnnxEngine
from branchwise.model.onnx.trace import write_graphs
from branchwise.model.rendering import Query, Rendered
from branchwise.storage import checksums
from branchwise.storage.scratch import staged_in_empty

# ONNX keeps a graph in one protobuf while it is traced.
MAX_BYTES = 2**31
MAX_LOGIT_ERROR = 2e-3

logger = logging.getLogger(__name__)


def _require_exportable(model: ResolvedModel) -> None:
    spec = model.manifest.spec
    if not get_traits(spec).embeds_states:
        layout = f"an encoder in the `{spec.template.kind}` layout"
        what = layout if get_traits(spec).is_encoder else "a causal model"
        raise InputError(
            f"{model.uri} is {what}, and only an encoder in the `apart` layout can be exported to ONNX. "
            "Train one, with this model as its teacher."
        )
    if escalation := model.manifest.escalation:
        raise InputError(
            f"{model.uri} escalates to {escalation.to}, which an ONNX export cannot hold. Run `branchwise "
            f"models escalate {model.uri} --stop`, and export the result."
        )


def _make_probes(model: ResolvedModel, network: Network) -> list[Rendered]:
    """Returns requests of several lengths, the longest in two windows if the limit allows."""
    renderer = network.renderer
    new = Choice(type="choice", instructions="Where is it?", criteria=dict.fromkeys(["here", "far away"]))
    questions = [new, *list(model.questions.by_id.values())[:1]]
    longest = min(1.2 * renderer.template.window, renderer.spec.limits.path_tokens / 4, 600)
    rng = np.random.default_rng(0)
    states = [" ".join(draw_sentences(count, renderer.tokenizer, rng)) for count in (longest / 8, longest)]
    return [renderer.render(Query(state, {"q": one})) for state in ["It is.", *states] for one in questions]


def export_onnx(name: str, out: Path) -> ResolvedModel:
    """Writes all that a model needs to answer, and keeps it only if it answers as the model does."""
    model = fetch_model(name)
    _require_exportable(model)
    manifest = model.manifest
    if manifest.precision == "bf16":
        logger.warning("Warning: %s was judged in bf16, and its export runs in fp32.", model.uri)
        manifest = manifest.model_copy(update={"precision": None})
    with staged_in_empty(out) as folder:
        network = model.load("fp32").cpu()
        if sum(weight.nbytes for weight in network.parameters()) >= MAX_BYTES:
            raise InputError(f"{model.uri} has over 2 GiB of weights, which is the most for an ONNX export.")
        probes = _make_probes(model, network)
        expected = np.concatenate([logits.detach().numpy() for logits in network.reference_logits(probes)])
        write_graphs(network, folder, with_int8=manifest.precision == "int8")
        actual = OnnxEngine(folder, manifest.spec, network.tokenizer, is_int8=False).logits(probes).logits
        if not (error := np.abs(actual - expected).max()) <= MAX_LOGIT_ERROR:
            raise BranchwiseError(f"In ONNX, {model.uri} gives logits that differ by {error:.2g}.")

        network.tokenizer.backend.save(str(folder / TOKENIZER), pretty=False)
        for file in (NGRAMS, TOPICS, WORDS, RECIPE):
            if model.checkpoint and (model.checkpoint.folder / file).is_file():
                shutil.copyfile(model.checkpoint.folder / file, folder / file)
        manifest.write(folder)
        export = OnnxExport(model=model.uri, name=model.name)
        (folder / ONNX_EXPORT).write_text(export.model_dump_json(indent=2))
        checksums.write(folder, checksums.hash_folder(folder))
    return model
