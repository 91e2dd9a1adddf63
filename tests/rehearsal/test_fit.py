"""The peak memory of every phase of each GPU recipe, against the machines that it is said to run on."""

from pathlib import Path

import pytest
import torch
import yaml
from cards import CARDS, GIB, INSTANCES, Machine
from transformers import AutoConfig

from branchwise.model.compute import Compute
from branchwise.model.spec import Limits
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.train import preflight
from branchwise_pipelines.train.memory import Setting

ROOT = Path(__file__).parents[2]
# Qwen3.5-4B and -9B. The config's defaults give their layers, heads and vocabulary.
SHAPES = {
    "hub:jaredpalmer/kev-4b@v1.0": {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
    },
    "hub:jaredpalmer/kev-9b@v1.0": {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "tie_word_embeddings": False,
    },
}
# What each recipe's comment asks for.
PROMISED = {
    "banking77-4b": Machine("L4", 1, 32e9),
    "banking77-8b": Machine("L40S", 2, 256e9),
    "general-4b": Machine("L4", 1, 32e9),
}
# Longer than any record of the recipes' data sets.
LONGEST_RECORD = 2048


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


def launched(role):
    group = load("cluster.yaml")["available_node_types"][role]
    machine = INSTANCES[group["node_config"]["InstanceType"]]
    assert machine.gpus == group["resources"]["GPU"]
    return machine


def pod(name):
    spec = load(f"kuberay/{name}.yaml")["spec"]
    (group,) = (spec.get("rayClusterSpec") or spec["rayClusterConfig"])["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    card = group["template"]["metadata"]["annotations"]["branchwise/smallest-card"]
    return Machine(card, limits["nvidia.com/gpu"], int(limits["memory"].removesuffix("Gi")) * GIB)


def recipe_and_config(name):
    recipe = load_recipe(ROOT / "pipelines" / "recipes" / f"{name}.yaml")
    return recipe, AutoConfig.for_model("qwen3_5_text", **SHAPES[recipe.start_from])


def run_phases(name, machine):
    recipe, config = recipe_and_config(name)
    setting = Setting(config, recipe.train, machine.gpus, Compute(torch.device("cuda"), torch.bfloat16))
    packs = [(stage.tune, max(recipe.train.pack_tokens, LONGEST_RECORD)) for stage in recipe.train.stages]
    checkpointing = setting.wants_checkpointing(packs, CARDS[machine.card].memory)
    return [
        *(preflight.training(setting, *pack, checkpointing, machine.gpus) for pack in packs),
        *preflight.finishing(
            config, Limits().path_tokens, LONGEST_RECORD, Compute(torch.device("cuda"), torch.bfloat16)
        ),
    ]


def shortfalls(planned, machine):
    print(f"\n{machine.gpus} x {machine.card}, {machine.memory / GIB:.0f} GiB", *planned, sep="\n  ")
    return preflight.shortfalls(planned, preflight.Machine(CARDS[machine.card].memory, machine.memory))


def test_every_recipe_for_a_large_backbone_is_here():
    recipes = map(load_recipe, ROOT.glob("pipelines/recipes/*.yaml"))
    small = ("HuggingFaceTB/SmolLM2", "sentence-transformers/", "answerdotai/ModernBERT-base")
    starts = {recipe.name: (recipe.start_from or recipe.backbone).removeprefix("chat:") for recipe in recipes}
    assert {name for name, start in starts.items() if not start.startswith(small)} == PROMISED.keys()


@pytest.mark.parametrize("where", ["its comment", "cluster.yaml", "rayjob.yaml"])
@pytest.mark.parametrize("name", PROMISED)
def test_every_phase_of_a_run_fits(name, where):
    machine = {
        "its comment": PROMISED[name],
        "cluster.yaml": launched("training"),
        "rayjob.yaml": pod("rayjob"),
    }
    assert not shortfalls(run_phases(name, machine[where]), machine[where])


@pytest.mark.parametrize("where", ["cluster.yaml", "rayservice.yaml"])
@pytest.mark.parametrize("name", PROMISED)
def test_a_replica_fits(name, where):
    machine = {"cluster.yaml": launched("serving"), "rayservice.yaml": pod("rayservice")}[where]
    replica = preflight.serving(
        recipe_and_config(name)[1], Limits().path_tokens, Compute(torch.device("cuda"), torch.bfloat16)
    )
    assert not shortfalls([replica], machine)


def test_a_machine_that_is_too_small_is_found_out():
    machine = Machine("L4", 4, 64 * GIB)
    found = " ".join(shortfalls(run_phases("banking77-8b", machine), machine))
    assert "checking in fp32 needs about" in found
    assert "of host memory, and there is 64.0" in found
