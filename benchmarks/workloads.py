"""Fixed, seeded workloads. Each call of `requests` makes new states, or new questions on a known state."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from branchwise.contract.records import Record

Request = dict[str, Any]
Requests = Callable[[random.Random], list[Request]]

# Each is one token in the benchmark's backbones, so a state of N words has N tokens.
WORDS = """order parcel card account refund payment late broken screen login price week month call email
customer invoice address delivery error update password money bank transfer fee app phone store help"""
VOCABULARY = WORDS.split()


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(VOCABULARY, k=count))


def questions(rng: random.Random, count: int) -> dict[str, Any]:
    """Choice, Noul and Score in turn, no two alike."""
    kinds: list[dict[str, Any]] = [
        {"type": "choice", "criteria": dict.fromkeys(["billing", "shipping", "account", "technical"])},
        {"type": "noul"},
        {"type": "score", "criteria": ["low", "medium", "high"]},
    ]
    return {
        f"q{n}": kinds[n % 3] | {"instructions": f"What about the {words(rng, 6)}?"} for n in range(count)
    }


def cold(state_tokens: int, num_questions: int, num_requests: int = 1) -> Requests:
    def requests(rng: random.Random) -> list[Request]:
        asked = questions(rng, num_questions)
        return [{"state": words(rng, state_tokens), "questions": asked} for _ in range(num_requests)]

    return requests


def varied(shortest: int, longest: int, num_requests: int) -> Requests:
    """States of any length in that range, on three questions that never change."""
    asked = questions(random.Random("varied"), 3)
    return lambda rng: [
        {"state": words(rng, rng.randint(shortest, longest)), "questions": asked} for _ in range(num_requests)
    ]


def labelled(
    rng: random.Random, state_tokens: tuple[int, int], num_questions: int, count: int
) -> list[Record]:
    labels = {"choice": "billing", "noul": True, "score": 1}
    asked = [q | {"label": labels[q["type"]]} for q in questions(rng, max(3, num_questions)).values()]
    return [
        Record.model_validate(
            {
                "state": words(rng, rng.randint(*state_tokens)),
                "questions": {f"q{n}": asked[(row + n) % len(asked)] for n in range(num_questions)},
            }
        )
        for row in range(count)
    ]


def known_state(rng: random.Random) -> list[Request]:
    return [{"state": words(random.Random("known"), 2000), "questions": questions(rng, 3)}]


def known_menu(rng: random.Random) -> list[Request]:
    # Banking77's shape: 77 names of 3.4 tokens on average, and messages of 13 tokens.
    fixed = random.Random("menu")
    names = [words(fixed, 3 + (number % 5 < 2)).replace(" ", "_") for number in range(77)]
    menu = {
        "type": "choice",
        "instructions": "What does this message ask about?",
        "criteria": dict.fromkeys(names),
    }
    assert len(menu["criteria"]) == 77
    return [{"state": words(rng, 13), "questions": {"intent": menu}} for _ in range(16)]


@dataclass(frozen=True)
class Workload:
    title: str
    requests: Requests
    targets: dict[str, float]
    """The least speed-up over each named contender."""


WORKLOADS = {
    "short": Workload("40-token states, 3 questions each, 32 requests", cold(40, 3, 32), {}),
    "medium": Workload("512-token state, 8 questions", cold(512, 8), {}),
    "wide": Workload("2,000-token state, 200 questions", cold(2000, 200), {"any2jev": 2.5}),
    "warm-state": Workload(
        "3 new questions on a known 2,000-token state", known_state, {"any2jev": 12, "one pass": 12}
    ),
    "warm-menu": Workload("16 short states against a warm 77-option menu", known_menu, {"any2jev": 20}),
}
