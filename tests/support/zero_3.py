"""One worker of a ZeRO-3 stage: steps, a validation and an export, with the limits scaled to a tiny backbone.

With DeepSpeed's own limits a tiny backbone is gathered whole, which hides what prefetching does.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

from branchwise.artifacts.backbones import describe_backbone
from branchwise.contract.records import Record
from branchwise.formats.manifest import Manifest
from branchwise.loading.resolve import fetch_model
from branchwise.storage.location import Location
from tiny import largest_gap, save_backbone

PREFETCH = "stage3_prefetch_bucket_size"
QUESTION = {
    "type": "choice",
    "instructions": "which",
    "criteria": {"red": None, "blue": None},
    "label": "red",
}
RECORDS = [
    Record.model_validate({"state": "red box " * n, "questions": {"q": QUESTION}}) for n in (1, 5, 9, 20)
]


def export_gap(folder, tune, precision, workers, **shape):
    """Between the answers of the last validation and those of the exported checkpoint."""
    backbone = save_backbone(folder / "backbone", "qwen3", num_hidden_layers=4, **shape)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    command = [sys.executable, __file__, folder, backbone, tune, precision, str(workers)]
    processes = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(workers)]
    try:
        assert [process.wait(900) for process in processes] == [0] * workers
    finally:
        for process in processes:
            process.kill()
    model = fetch_model(folder / "exported").load()
    with torch.no_grad():
        exported = model([model.renderer.render_record(record) for record in RECORDS])
    return largest_gap(exported, torch.load(folder / "validated.pt"))


def work(folder, backbone, tune, precision, workers, rank):
    from branchwise_pipelines.recipe.schema import Recipe
    from branchwise_pipelines.train.data.batches import plain_example
    from branchwise_pipelines.train.process_group import join_group
    from branchwise_pipelines.train.worker import weights, zero
    from branchwise_pipelines.train.worker.passes import Passes

    config = zero._config
    assert config(Recipe(name="a", sources=[{"files": "a.jsonl"}]).train)["zero_optimization"][PREFETCH]

    def scaled_down(train):
        settings = config(train)
        settings["zero_optimization"] |= {PREFETCH: 5_000, "stage3_max_live_parameters": 50_000}
        settings["zero_optimization"]["stage3_param_persistence_threshold"] = 100
        return settings

    zero._config = scaled_down
    join_group(f"{folder}/rendezvous", 600, int(rank), int(workers))
    train = {"zero": 3, "precision": precision}
    recipe = Recipe(name="tiny", backbone=backbone, sources=[{"files": "a.jsonl"}], train=train)
    spec, tokenizer = describe_backbone(backbone)
    model = weights.load(None, spec, tokenizer, recipe, tune)
    (engine := zero.start_engine(model, recipe.train)).train()
    passes = Passes(engine, model, 2048)
    examples = [plain_example(row, record, model.renderer) for row, record in enumerate(RECORDS)]
    for _ in range(2):
        for _ in range(3):
            for _, logits, _ in passes.each_pack(examples):
                engine.backward(-logits.log_softmax(-1)[:, 0].mean())
            zero.update(engine, recipe.train, 1e-4, 1e-4)
        validated = torch.cat(passes.logits(examples))
        manifest = Manifest(name="tiny", spec=spec, weights="none")
        weights.export(model, manifest, [], None, tune, Location.at(f"{folder}/exported"))
    if rank == "0":
        torch.save(validated, Path(folder, "validated.pt"))


if __name__ == "__main__":
    work(*sys.argv[1:])
