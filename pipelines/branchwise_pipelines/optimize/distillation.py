"""Dropping a model's last layers, and training what is left to answer as its parent does.

The steps are a run's own, with every row anchored to the parent's answers. They are taken in this process,
since starting Ray and DeepSpeed for each depth would take longer than an encoder's training.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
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
from branchwise.errors import BranchwiseError
from branchwise.lifecycle.predictor import predict_records, progress_seconds, render_record
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.compute import Compute, has_bf16
from branchwise.model.family import get_traits
from branchwise.model.network import Network
from branchwise.model.rendering import Rendered
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.data import schedule
from branchwise_pipelines.train.data.batches import Example
from branchwise_pipelines.train.run_folder import Progress
from branchwise_pipelines.train.worker.learner import Learner
from branchwise_pipelines.train.worker.passes import Passes

DEFAULTS = Train()
BATCH_SIZE = 64
MAX_EPOCHS = 8
# Softer answers also teach which wrong options are near.
SOFTENING = 2.0
SMALL_PARTS_RATE = 1e-3
FULL_WEIGHTS_RATE = 2e-4
# A chat or published model is read through its own logits, which a faster rate would wreck.
IMPORTED_RATE = 1e-4


class Distillation:
    """As many of the records as the steps can use, each with the parent's softened logits."""

    def __init__(self, parent: ResolvedModel, records: SourcedRecords, steps: int) -> None:
        self._steps = steps
        self.records = random.Random(0).sample(list(records), min(len(records), steps * BATCH_SIZE))
        self._temperature = SOFTENING * parent.manifest.temperatures.temperature
        engine = parent.engine()
        self._logits = {}
        self._examples = []
        for row, own in enumerate(predict_records(engine, self.records)):
            logits = pad_sequence([each.logits for each in own], batch_first=True, padding_value=-torch.inf)
            self._logits[row] = logits / self._temperature
            record = self.records[row][1]
            rendered = render_record(engine.renderer, own[0].record)
            # A weight says how far to trust a label, and no label is read here.
            self._examples.append(Example(row, record.model_copy(update={"weight": 1.0}), rendered))

    def _draw(self, step: schedule.Step) -> list[Example]:
        return [self._examples[row] for row in step.rows]

    def train(self, network: Network, is_whole: bool) -> None:
        torch.manual_seed(0)
        if not (is_whole or network.adapter()):
            network.add_lora(DEFAULTS.lora_rank, DEFAULTS.lora_alpha)
        if max(example.rendered.compute_tokens for example in self._examples) > DEFAULTS.pack_tokens:
            network.recompute_activations()
        student = _Student(network, is_whole, self._temperature).train()
        passes = Passes(student, network, DEFAULTS.pack_tokens)
        learner = Learner(self._draw, lambda row: self.records[row][0], passes, student.update)
        head_lr = IMPORTED_RATE if get_traits(network.spec).is_imported else SMALL_PARTS_RATE
        lr = FULL_WEIGHTS_RATE if is_whole else head_lr
        plan = Train(batch_size=BATCH_SIZE, epochs=MAX_EPOCHS, steps=self._steps, lr=lr, head_lr=head_lr)
        count = len(self.records)
        steps = list(schedule.steps(plan, count, schedule.every_row_in_turn(count, 0)))
        every = progress_seconds()
        try:
            for step in tqdm(steps, "Distilling", leave=False, unit="step", mininterval=every, delay=every):
                learner.take(step, Progress(), self._logits, anchored=self._logits)
        except BranchwiseError:
            raise BranchwiseError("Distillation diverged. To go without it, give --steps 0.") from None
        network.eval()


class _Student(nn.Module):
    """Takes the place of DeepSpeed's engine around the network, and softens its logits."""

    def __init__(self, network: Network, is_whole: bool, temperature: float) -> None:
        super().__init__()
        self.network = network.to(network.compute.device).requires_grad_(False)
        self._temperature = temperature
        linears = (module for module in network.backbone.modules() if isinstance(module, nn.Linear))
        whole = (weight for linear in linears for weight in linear.parameters())
        tuned = (network.head.learned().values(), whole if is_whole else network.adapter())
        groups = [{"params": [weight.requires_grad_() for weight in group]} for group in tuned]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)

    def forward(self, network: Network, batch: Sequence[Rendered]) -> Tensor:
        is_mixed = has_bf16() and network.compute.is_fp32
        with torch.autocast(network.compute.device.type, torch.bfloat16, enabled=is_mixed):
            features = network.features(batch)
        return network.apply_head(features.float(), batch) / self._temperature

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self, head_lr: float, backbone_lr: float) -> float:
        for group, rate in zip(self._optimizer.param_groups, (head_lr, backbone_lr), strict=True):
            group["lr"] = rate
        norm = nn.utils.clip_grad_norm_(self.parameters(), DEFAULTS.clip)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm)

    def zero_optimization_partition_weights(self) -> bool:
        return False


def drop_layers(
    model: ResolvedModel, layers: int, folder: Path, distillation: Distillation | None = None
) -> ResolvedModel:
    """Writes the model's first layers to the folder, after the distillation if there is one."""
    spec = with_layers(model.manifest.spec, layers, model.tuned_backbone())
    # An encoder is small enough to tune and store whole, and then runs with no adapter to slow it.
    is_whole = get_traits(spec).is_encoder
    network = model.load_network(Compute.for_training("bf16" if has_bf16() and not is_whole else "fp32"))
    network.use_spec(spec)
    if is_whole and network.adapter():
        network.backbone = network.backbone.merge_and_unload()
    trained = model.trained_states()
    if distillation:
        distillation.train(network, is_whole)
        trained |= {record.state_hash() for _, record in distillation.records}

    has_full = is_whole or model.manifest.has_full_weights
    manifest = model.manifest.with_weights(has_full, bool(network.adapter()))
    manifest.spec = spec
    inherited = {NGRAMS, RECIPE, REVIEWED, TOPICS, TOPIC_ENCODER, BACKBONE}
    if manifest.topics and not manifest.topics.has_encoder:  # its own vectors have moved, so it learns anew
        manifest.topics.limit = None
        inherited.remove(TOPICS)
    weights.save(network, manifest, trained, folder)
    if is_whole:
        weights.write_full_weights(network, network.full_weights().items(), folder / BACKBONE)
        inherited.remove(BACKBONE)
    checkpoint = Checkpoint(folder)
    checkpoint.match_modes()
    for file in model.checkpoint.folder.iterdir() if model.checkpoint else ():
        if file.name in inherited:
            (folder / file.name).symlink_to(file.resolve())  # storing the model copies it
    return replace(model, manifest=manifest, checkpoint=checkpoint)
