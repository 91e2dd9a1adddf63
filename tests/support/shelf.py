"""Registered versions to promote and to move."""

import json
import random

from answers import save_checkpoint
from branchwise import Decider
from branchwise.lifecycle.records import as_lines, from_lines
from branchwise.registry.versions import VALIDATION, Registry
from tiny import WORDS, text


class Shelf:
    """Versions of one model. Two seeds answer differently, and either can be made right by definition."""

    def __init__(self, name, folder, backbone):
        self.name, self.folder, self.backbone, self.registry = name, folder, backbone, Registry()

    def label_records(self, seed, count, task="default"):
        rng, records = random.Random(task), []
        for number in range(count):
            question = {"type": "choice", "criteria": dict.fromkeys(rng.sample(WORDS, 3))}
            records.append(
                {"state": f"{task} {number} {text(rng, 5)}", "questions": {"q": question}, "task": task}
            )
        decider = Decider.load(save_checkpoint(self.folder / f"labeller-{seed}", self.backbone, seed=seed))
        for record, response in zip(records, decider.decide_many(records), strict=True):
            record["questions"]["q"]["label"] = response["answers"]["q"]["choice"]
        return records

    def add(self, records=(), seed=0, temperature=0.25, trained_on=()):
        folder = self.folder / f"checkpoint-{len(list(self.folder.iterdir()))}"
        save_checkpoint(folder, self.backbone, self.name, seed, temperature, trained_on)
        lines = as_lines(from_lines("\n".join(map(json.dumps, records)), "a test"))
        with self.registry.run(self.name) as run:
            return self.registry.register(folder, run, {"test.accuracy": 0.5}, {VALIDATION: lines}).uri

    def champion(self):
        return self.registry.resolve(f"models:/{self.name}@champion").uri
