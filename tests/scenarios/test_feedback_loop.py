"""`branchwise feedback`, with the decisions of a trained model whose traffic shifts."""

import json
import random
from pathlib import Path

import openpyxl
import pytest

from aliases import point
from branchwise import Decider, InputError
from branchwise.artifacts.dataset import read_records
from branchwise.contract.answers import find_top, get_probabilities
from branchwise.contract.requests import Request
from branchwise.formats.dataset import SPLITS
from branchwise.formats.decision_log import DecisionLog, read_lines
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import fetch_model
from branchwise.registry.aliases import Aliases
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise.storage.copies import copy_tree
from branchwise_pipelines.feedback.outcome_files import read_outcomes
from branchwise_pipelines.ingest.questions import choose_questions
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.stored import read_trained_recipe
from branchwise_pipelines.run import run_recipe
from calling import command
from logged import answered, decision, outcome, write_log
from toy_task import COLOURS, QUESTIONS, SIZES

STEADY, SHIFTED = 200, 400


@pytest.fixture(scope="module")
def champion(trained, tmp_path_factory):
    """A copy under another name, so that its successor disturbs no other test."""
    copy_tree(Path(trained["checkpoint"]), folder := tmp_path_factory.mktemp("looped"))
    write_revision(folder, fetch_model(folder).manifest.model_copy(update={"name": "looped"}))
    point(uri := import_version(Registry(), folder).uri)
    return uri


@pytest.fixture(scope="module")
def traffic(champion):
    """After the shift a box that is `not` red is green, which the champion cannot know."""
    rng, states = random.Random(1), {}
    while len(states) < STEADY + SHIFTED:
        colour, filler = (
            rng.choice(COLOURS),
            rng.choices(["the", "a", "of", "and", "box"], k=rng.randint(3, 4)),
        )
        is_new = len(states) >= STEADY and rng.random() < 0.6
        words = [*filler, rng.choice(SIZES), "not red" if is_new else colour, rng.choice(["round", "square"])]
        states.setdefault(" ".join(words), "green" if is_new else colour)
    requests = [Request(state=state, questions={"colour": QUESTIONS["colour"]}) for state in states]
    decisions = []
    for hour, (state, response) in enumerate(
        zip(states, Decider.load(champion).decide_many(requests), strict=True)
    ):
        given = response.answers["colour"]
        colour = answered(QUESTIONS["colour"], list(get_probabilities(given).values()), find_top(given)[0])
        decisions.append(decision(state, 3600 * hour, champion, colour=colour))
    return decisions, states


@pytest.fixture
def log(traffic, tmp_path):
    """Every third outcome is partial, they come in reverse, ten come twice, and one matches nothing."""
    decisions, truth = traffic
    told = [
        outcome(own, label=truth[own.state])
        if number % 3
        else outcome(own, was_right=truth[own.state] == own.answers["colour"].action)
        for number, own in enumerate(decisions)
    ]
    return write_log(
        tmp_path / "log", decisions, told[::-1], told[:10], [outcome(decision(), label="red")]
    ).root


def test_the_report_notices_the_shift_and_only_then(log, traffic, capsys):
    result, (decisions, truth) = command(capsys, "feedback", "report", log, "--periods", 3), traffic
    assert result["outcomes"] == {"used": STEADY + SHIFTED, "duplicate": 10, "replaced": 0, "unmatched": 1}
    ((steady, *shifted),) = (own["periods"] for own in result["questions"])
    assert steady["drift"] == [] and all("accuracy" in period["drift"] for period in shifted)
    right = sum(own.answers["colour"].action == truth[own.state] for own in decisions)
    assert result["drifted"] and result["questions"][0]["accuracy"] == pytest.approx(right / len(decisions))


def test_records_are_split_by_time_beside_a_recipe_for_the_champion(log, tmp_path, capsys):
    found = command(capsys, "feedback", "records", log, "--out", tmp_path / "out", "--test", 0.2)
    assert [own["records"] for own in found["splits"].values()] == [360, 60, 60, 120]
    times = [sorted(r.time for _, r in read_records(tmp_path / "out" / f"{s}.jsonl", s)) for s in SPLITS]
    assert all(times[n][-1] < times[n + 1][0] for n in range(3))
    assert len((tmp_path / "out/unmatched.jsonl").read_text().splitlines()) == 1
    assert load_recipe(Path(found["recipe"])).start_from == "models:/looped@champion"


def test_a_split_too_small_for_the_gate_is_called_out(log, tmp_path, capsys, caplog):
    command(capsys, "feedback", "records", log, "--out", tmp_path / "out", "--calibration", 0.05)
    assert [message for message in caplog.messages if "the gate" in message] == [
        "Warning: the gate needs 30 full labels in the calibration split, which has 20. Raise --calibration."
    ]


@pytest.mark.slow
def test_the_shipped_recipe_retrains_on_the_records_and_passes_the_gate(log, tmp_path, capsys, caplog):
    caplog.set_level("INFO", "branchwise.lifecycle")
    found = command(capsys, "feedback", "records", log, "--out", tmp_path / "out", "--test", 0.2)
    result = run_recipe(
        load_recipe(
            Path(found["recipe"]), ["train.workers=1", "train.lr=5e-3", "train.epochs=4", "replay=0.5"]
        )
    ).dump()
    assert (result["failed_rules"], result["promoted"]) == ([], True)
    assert "models:/looped/2. It is now the champion, in place of models:/looped/1." in caplog.text
    assert [(move.action, move.version) for move in Aliases(Registry(), "looped").history()][1:] == [
        ("promote", 2)
    ]
    asked = choose_questions(
        None, read_trained_recipe(fetch_model(result["model"]).checkpoint), None, [], False
    )
    assert (asked.sources[0].state, set(asked.sources[0].questions)) == ("text", set(QUESTIONS))

    since = found["splits"]["test"]["from"]
    (own,) = command(capsys, "feedback", "estimate", log, result["model"], "--since", since)["questions"]
    assert own["intervals"]["difference"][0] <= own["difference"] <= own["intervals"]["difference"][1] < 0
    assert own["cost"] < 0.1 < 0.4 < own["logged_cost"]


def test_erased_requests_leave_the_files_and_a_late_outcome_does_not_bring_them_back(
    bucket, cluster, tmp_path, capsys
):
    gone, kept = decision("erase me"), decision("keep me")
    log = write_log(bucket / "log", [gone, kept], [outcome(gone, label="red"), outcome(kept, label="red")])
    (tmp_path / "ids").write_text(f"\n{gone.request_id.upper()}\r\n")
    unknown = decision().request_id
    erased = command(capsys, "feedback", "erase", log.root, unknown, "--file", tmp_path / "ids")
    assert erased == {"decisions": 1, "outcomes": 1, "not_found": [unknown]}
    files = [*log.files("decisions"), *log.files("outcomes")]
    assert [request_id for file in files for request_id, _ in read_lines(file)] == [kept.request_id] * 2
    write_log(log.root, [gone], [outcome(gone, label="red")])
    found = command(capsys, "feedback", "report", log.root)
    assert (found["decisions"], sum(found["outcomes"].values())) == (1, 1)


ID = "req_067c24e0082fe7204f9d1385b13c2c5c"


def added(tmp_path, capsys, name, text, *arguments):
    log = DecisionLog.create(str(tmp_path / "log"), {})
    (tmp_path / name).write_text(text)
    command(capsys, "feedback", "add", log.root, tmp_path / name, *arguments)
    stored = [json.loads(line) for file in log.files("outcomes") for _, line in read_lines(file)]
    return [(own["request_id"], own["question"], own["label"], own["was_right"]) for own in stored]


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("a.csv", f"request_id,question,label,was_right\n{ID},q,red,\n{ID},q,,no\n", []),
        (
            "a.csv",
            f"March\n\nRequest ID;Question;Label;Was right\n{ID};q;red;\n{ID};q;;\n{ID.upper()};q;;FALSE\n",
            [],
        ),
        (
            "a.tsv",
            f"id\tteam\twas_right\n{ID}\tred\t\n{ID}\t\t0\n",
            ["request_id=id", "label=team", "--question=q"],
        ),
        (
            "a.jsonl",
            f'{{"request_id": "{ID}", "label": "red"}}\n{{"request_id": "{ID}", "was_right": false}}',
            ["--question=q"],
        ),
    ],
)
def test_a_file_of_outcomes_reads_the_same_however_it_was_saved(tmp_path, capsys, name, text, arguments):
    assert added(tmp_path, capsys, name, text, *arguments) == [(ID, "q", "red", None), (ID, "q", None, False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"request_id,question,label\n{ID},q,red\nticket-7,q,red\n",
            "line 3: 'ticket-7' is not a request id",
        ),
        (f"request_id,question,was_right\n{ID},q,maybe\n", "Write yes or no"),
        (f"request_id,question,was_right\n{ID},q,y\0\n", "Write yes or no"),
        (f"request_id,label\n{ID},red\n", "--question"),
        (f"request_id,question,team\n{ID},q,red\n", "label=COLUMN"),
        (f"id,question,label\n{ID},q,red\n", "request_id=COLUMN"),
    ],
)
def test_a_bad_file_of_outcomes_is_refused_whole(tmp_path, capsys, text, message):
    with pytest.raises(InputError, match=message):
        added(tmp_path, capsys, "a.csv", text)
    assert not (tmp_path / "log/outcomes").exists()


def test_outcomes_are_found_on_their_own_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me: fill in the other sheet"])
    sheet = book.create_sheet("Outcomes")
    for row in (["Checked in May"], ["Request ID", "question", "label"], [ID, "q", "red"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    (only,), _ = read_outcomes(str(tmp_path / "a.xlsx"), [], None)
    assert (only.request_id, only.label) == (ID, "red")
