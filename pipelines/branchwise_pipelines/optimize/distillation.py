"""Cutting a model's last layers, and training what is left to answer as its parent does.

Shapes: Q questions, K the most outcomes.
"""

import math
import random
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from branchwise.artifacts import weights
from branchwise.artifacts.backbones import with_layers
from branchwise.artifacts.checkpoint import (
    BACKBONE,
    NGRAMS,
    RECIPE,
    REVIEWED,
    TOPIC_ENCODER,
    TOPICS,
    Checkpoint,
)
from branchwise.contract.records import SourcedRecords
from branchwise.errors import BranchwiseError, error_prefix
from branchwise.lifecycle.predictor import logits_of, progress_seconds
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.compute import Compute, has_bf16
from branchwise.model.network import Network
from branchwise.model.rendering import Rendered, fill_packs
from branchwise.model.spec import DEFAULT_PACK_TOKENS

BATCH_SIZE = 64
MAX_EPOCHS = 8
# Softer answers also teach which wrong options are near.
SOFTENING = 2.0
LORA_RANK = 16
SMALL_PARTS_RATE = 1e-3
FULL_WEIGHTS_RATE = 2e-4
# A chat or published model is read through its own logits, which a faster rate would wreck.
FOREIGN_RATE = 1e-4
WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class Lesson:
    """A record, and the parent's logits for each of its questions."""

    rendered: Rendered
    state_hash: int
    logits: list[Tensor]


def lessons_from(parent: ResolvedModel, records: SourcedRecords, steps: int) -> list[Lesson]:
    """Has the parent answer as many of the records as that many steps can use."""
    records = random.Random(0).sample(list(records), min(len(records), steps * BATCH_SIZE))
    engine = parent.engine()
    lessons = []
    for (place, record), rows in zip(records, logits_of(engine, records), strict=True):
        with error_prefix(place):
            rendered = engine.renderer.render_record(record)
        lessons.append(Lesson(rendered, record.state_hash(), [row.clone() for row in rows]))
    return lessons


def cut(
    model: ResolvedModel, layers: int, folder: Path, lessons: Sequence[Lesson] = (), steps: int = 0
) -> ResolvedModel:
    """Writes the model's first layers to the folder, trained on the lessons if there are any."""
    spec = with_layers(model.manifest.spec, layers, model.tuned_backbone())
    # An encoder is small enough to tune and store whole, and then runs with no adapter to slow it.
    is_whole = bool(spec.layout)
    network = model.load_on(Compute.for_training("bf16" if has_bf16() and not is_whole else "fp32"))
    network.use_spec(spec)
    if is_whole and network.adapter():
        network.backbone = network.backbone.merge_and_unload()
    if lessons:
        _distil(network, is_whole, lessons, steps, SOFTENING * model.manifest.temperatures.temperature)

    held = {"full": is_whole or model.manifest.has_full_weights, "adapter": bool(network.adapter())}
    kind = "+".join(name for name in held if held[name]) or "none"
    manifest = model.manifest.model_copy(update={"spec": spec, "weights": kind})
    weights.save(network, manifest, model.trained_states() | {each.state_hash for each in lessons}, folder)
    if is_whole:
        weights.write_full_weights(network, network.full_weights().items(), folder / BACKBONE)
    elif tuned := model.tuned_backbone():
        (folder / BACKBONE).symlink_to(Path(tuned.name).resolve())  # storing the model copies it
    for name in (NGRAMS, RECIPE, REVIEWED, TOPICS):
        if model.checkpoint and (model.checkpoint.folder / name).is_file():
            shutil.copyfile(model.checkpoint.folder / name, folder / name)
    if model.checkpoint and manifest.topics and manifest.topics.has_encoder:
        (folder / TOPIC_ENCODER).symlink_to((model.checkpoint.folder / TOPIC_ENCODER).resolve())
    checkpoint = Checkpoint(folder)
    checkpoint.match_modes()
    return replace(model, manifest=manifest, checkpoint=checkpoint)


def _optimizer(network: Network, is_whole: bool) -> torch.optim.Optimizer:
    if not (is_whole or network.adapter()):
        network.add_lora(LORA_RANK, 2 * LORA_RANK)
    network.to(network.compute.device).requires_grad_(False)
    linears = (module for module in network.backbone.modules() if isinstance(module, nn.Linear))
    whole = [parameter for linear in linears for parameter in linear.parameters()] if is_whole else []
    small = [*network.head.learned().values(), *network.adapter()]
    for parameter in (*whole, *small):
        parameter.requires_grad_()
    small_rate = FOREIGN_RATE if network.spec.is_foreign else SMALL_PARTS_RATE
    groups = [{"params": whole, "lr": FULL_WEIGHTS_RATE}, {"params": small, "lr": small_rate}]
    return torch.optim.AdamW(groups, weight_decay=0, fused=True)


def _batches(lessons: Sequence[Lesson], steps: int) -> Iterator[list[Lesson]]:
    epochs = (random.Random(epoch).sample(lessons, len(lessons)) for epoch in count())
    endless = chain.from_iterable(epochs)
    for _ in range(steps):
        yield list(islice(endless, min(BATCH_SIZE, len(lessons))))


def _loss(network: Network, pack: Sequence[Lesson], temperature: float) -> Tensor:
    """Returns the cross-entropy against the parent's softened answers, summed over the questions."""
    batch = [lesson.rendered for lesson in pack]
    is_mixed = has_bf16() and network.compute.is_fp32
    with torch.autocast(network.compute.device.type, torch.bfloat16, enabled=is_mixed):
        features = network.features(batch)
    logits_QK = network.logits_from(features.float(), batch)
    answers = [(row / temperature).softmax(0) for lesson in pack for row in lesson.logits]
    targets_QK = pad_sequence(answers, batch_first=True).to(logits_QK)
    return -(targets_QK * (logits_QK / temperature).log_softmax(1).nan_to_num(neginf=0)).sum()


def _distil(
    network: Network, is_whole: bool, lessons: Sequence[Lesson], steps: int, temperature: float
) -> None:
    steps = min(steps, MAX_EPOCHS * math.ceil(len(lessons) / BATCH_SIZE))
    torch.manual_seed(0)
    optimizer = _optimizer(network, is_whole)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (WARM_UP_SHARE * steps), 1 - step / steps)
    )
    if max(lesson.rendered.compute_tokens for lesson in lessons) > DEFAULT_PACK_TOKENS:
        network.recompute_activations()
    network.train()
    every = progress_seconds()
    batches = _batches(lessons, steps)
    for batch in tqdm(batches, "Recovering", steps, leave=False, unit="step", mininterval=every, delay=every):
        questions = sum(len(lesson.logits) for lesson in batch)
        for pack in fill_packs(batch, lambda lesson: lesson.rendered, DEFAULT_PACK_TOKENS):
            (_loss(network, pack, temperature) / questions).backward()
        if not nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
            raise BranchwiseError("Recovering the cut diverged. To try cuts without it, give --steps 0.")
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    network.eval()
