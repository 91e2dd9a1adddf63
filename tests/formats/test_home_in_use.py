"""A home with an encoder, a taught version that escalates and a log answers, serves and retrains."""

import json
import subprocess
import sys

import pytest

from archives import ARCHIVES, HOME_IN_USE, occupied, unpacked
from branchwise.artifacts.dataset import Dataset
from calling import call, endpoint
from commands import branchwise
from tiny import numbers


@pytest.fixture(params=sorted(ARCHIVES.glob("home-*.tar.xz")), ids=lambda path: path.name)
def stored(request):
    with occupied(HOME_IN_USE), unpacked(request.param, HOME_IN_USE) as root:
        yield json.loads((root / "expected.json").read_text())


ANSWERING = """
import json, sys
from branchwise import Decider
requests = json.load(sys.stdin)
print(json.dumps({name: Decider.load(f"models:/{name}").decide_many(requests) for name in sys.argv[1:]}))
"""


def answered(requests, *models):
    """In a process of its own, since MLflow would keep the database of the archive that was here before."""
    printed = subprocess.check_output(
        [sys.executable, "-c", ANSWERING, *models], input=json.dumps(requests), text=True
    )
    return json.loads(printed.splitlines()[-1])


def check(responses, expected):
    for response, given in zip(responses, expected, strict=True):
        assert response.get("x_warnings") == given.get("x_warnings")
        for name, answer in given["answers"].items():
            assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=1e-5)
            assert response["answers"][name].get("x_escalated") == answer.get("x_escalated")


def test_its_versions_keep_their_answers(stored):
    for name, responses in answered(stored["requests"], "mail@champion", "pile@champion").items():
        check(responses, stored[name.removesuffix("@champion")])


@pytest.mark.slow
def test_it_serves_and_retrains_from_its_log(stored):
    branchwise("clean", "--yes")
    models = ("models:/mail@champion", "models:/pile@champion")
    with endpoint(HOME_IN_USE, *models, "--decisions", "log") as (url, _):
        for name in ("mail", "pile"):
            check([call(url, request | {"model": name})[1] for request in stored["requests"]], stored[name])
    overrides = ["start_from=models:/pile@champion", "replay=0.2", "sources.1.decisions=log"]
    result = json.loads(branchwise("run", "pile.yaml", *overrides, "--json").stdout)
    assert result["model"] == "models:/pile/2"
    dataset = Dataset.at(result["dataset"])
    records = [r for split in dataset.manifest().counts for _, r in dataset.records(split)]
    logged = {r.state: r.questions.get("colour") for r in records if str(r.state).startswith("is ")}
    real = {state: asked.label for state, asked in logged.items() if asked and not asked.taught_by}
    assert real == stored["labels"]
    # The encoder only guessed at the new question, and the chat model answered it for the other.
    assert {r.questions["new"].taught_by for r in records if "new" in r.questions} == {
        f"chat:{HOME_IN_USE}/chat"
    }

    branchwise("run", "mail.yaml", "start_from=models:/mail@champion")
    texts = [{"text": "red", "sender": "a@b"}, {"sender": "[EMAIL]", "text": "red"}]
    first, second = answered([{"state": s, "x_ask": "all"} for s in texts], "mail/2")["mail/2"]
    assert numbers(first["answers"]["colour"]) == pytest.approx(
        numbers(second["answers"]["colour"]), abs=1e-5
    )
