"""How the cost of questions grows on a long cached state, on a tiny backbone with a 32k context."""

import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

from branchwise import Decider
from shapes import save_shape
from timing import seconds
from workloads import words


def cached_question_scaling(repeats: int) -> float:
    """The time for 1,500 new questions over that for 150."""
    rng = random.Random(0)
    state = words(rng, 23_000)
    with tempfile.TemporaryDirectory() as folder:
        decider = Decider.load(f"base:{save_shape('tiny', Path(folder))}")

    def ask(count: int) -> float:
        questions = {str(n): {"type": "noul", "instructions": words(rng, 5)} for n in range(count)}
        return seconds(partial(decider.decide, {"state": state, "questions": questions}))

    ask(1)
    return statistics.median(ask(1500) / ask(150) for _ in range(repeats))
