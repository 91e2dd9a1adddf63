"""Prints how many passes ran, and failed, while another thread compiled for a second backbone."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

from cards import CARDS
from pretending import Kernel, pretend

from branchwise.model import compute
from branchwise.model.spec import EngineSettings
from branchwise.model.tree.engine import runners, shared
from branchwise.model.tree.engine.engine import TreeEngine
from tiny import random_model, random_requests, render, save_backbone


def make_engine(head_width):
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(save_backbone(folder, "qwen3", head_dim=head_width))
        return TreeEngine(model, EngineSettings(pack_tokens=256, cache_mb=1))


def main():
    pretend(CARDS["L40S"], Kernel)
    shared.RUNNERS["cpu"] = runners.BucketedRunner
    compute.COMPILED_ON.add("cpu")
    old, new = make_engine(64), make_engine(128)
    old.warm_up()
    rendered, passes, failures = render(old.renderer, random_requests(0, count=1)), 0, set()
    with ThreadPoolExecutor(1) as brief_thread:
        warming = brief_thread.submit(new.warm_up)
        while not warming.done():
            passes += 1
            try:
                old.logits(rendered)
            except Exception as error:
                failures.add(repr(error)[:300])
        warming.result()
    print(json.dumps({"passes": passes, "failures": sorted(failures)}))


if __name__ == "__main__":
    main()
