"""Real MLflow, and tiny models whose accuracy on each task is arranged."""

from html.parser import HTMLParser
from pathlib import Path

import pytest

from aliases import point
from answers import evaluated, write_records
from branchwise import BranchwiseError, InputError
from branchwise.formats.erasures import LIVE_TASK
from branchwise.lifecycle import calibrate
from branchwise.lifecycle.judge import find_champion
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate, promote_once
from branchwise.lifecycle.results.versions import Verdict
from branchwise.registry.aliases import Aliases, Move
from calling import command


def promote(uri, **options):
    is_dry_run = options.pop("is_dry_run", False)
    return Gate(load_policy(), **options).promote(uri, is_dry_run).dump()


def failures(result):
    assert result["promoted"] == result["passed"]
    return {rule["name"] for rule in result["rules"] if not rule["passed"]}


def move(shelf, uri, previous):
    version = shelf.registry.resolve(uri).version
    Aliases(shelf.registry, shelf.name).move(
        Move(action="promote", alias="champion", version=version, previous=previous)
    )


def roll_back(shelf):
    Aliases(shelf.registry, shelf.name).roll_back("champion", "a reason")
    return shelf.champion()


def test_the_gate_refuses_the_uncalibrated_and_the_worse_and_passes_an_equal(shelf, mlflow, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_USER", "release-job")
    records = shelf.label_records(0, 100)
    assert failures(promote(first := shelf.add(records))) == set()
    assert "calibrated" in failures(promote(shelf.add(records, temperature=None)))
    refusal = promote(worse := shelf.add(records, seed=1))
    assert {"overall.accuracy", "overall.nll"} <= failures(refusal)
    assert "under the default policy" in Path(refusal["report"]).read_text()
    assert "against the champion's 1.000 on 100 questions" in Path(refusal["report"]).read_text().replace(
        "&#39;", "'"
    )
    assert shelf.champion() == first

    assert failures(promote(equal := shelf.add(records))) == set()
    assert shelf.champion() == equal
    with pytest.raises(InputError, match="needs a --reason"):
        promote(worse, force=True, reason=" ")
    assert promote(worse, force=True, reason="a drill")["promoted"]
    history = Aliases(shelf.registry, shelf.name).history()
    assert [(m.action, m.previous, m.version, m.reason) for m in history] == [
        ("promote", None, 1, None),
        ("promote", 1, 4, None),
        ("force", 4, 3, "a drill"),
    ]
    assert {m.who for m in history} == {"release-job"}
    assert any(rule.startswith("overall.accuracy") for rule in history[-1].failed_rules)
    assert any(
        a.path.startswith("gate-") for a in mlflow.list_artifacts(shelf.registry.resolve(worse).run_id)
    )
    assert [roll_back(shelf), roll_back(shelf)] == [equal, first]
    with pytest.raises(InputError, match="no earlier version"):
        roll_back(shelf)


def test_better_overall_but_worse_on_a_task_that_only_an_earlier_champion_has_records_for_is_refused(shelf):
    old_task, new_task = shelf.label_records(0, 40, "old"), shelf.label_records(1, 300, "new")
    old_task = [record | {"group": "all one"} for record in old_task]
    move(shelf, shelf.add(old_task), None)
    move(shelf, shelf.add(new_task[:5]), 1)
    result = promote(shelf.add(new_task, seed=1))
    assert failures(result) == {"per_task.accuracy of 'old'", "per_task.nll of 'old'"}


def test_records_that_either_trained_on_are_left_out(shelf):
    fair, own, theirs = (shelf.label_records(0, 40, task) for task in ("fair", "own", "theirs"))
    move(shelf, shelf.add(own, trained_on=theirs), None)
    result = promote(shelf.add([*fair, *theirs], trained_on=own), is_dry_run=True)
    compared = [rule["detail"] for rule in result["rules"] if "champion" in rule["detail"]]
    assert len(compared) == 4 and all("on 40 questions" in detail for detail in compared)
    assert failures(result) == {"per_task of 'own'"}
    assert any("'theirs' is left out" in note for note in result["notes"])
    assert failures(promote(shelf.add(theirs, trained_on=own))) == {"champion"}
    assert "validation" in failures(promote(shelf.add()))


@pytest.mark.parametrize(("seed", "failed"), [(0, set()), (1, {"per_task of 'own'"})])
def test_live_traffic_excuses_a_task_only_if_its_other_questions_keep_their_answers(shelf, seed, failed):
    own, live = shelf.label_records(0, 40, "own"), shelf.label_records(seed, 40, LIVE_TASK)
    move(shelf, shelf.add(own), None)
    assert failures(promote(shelf.add(live, seed=seed, trained_on=own))) == failed


def test_a_policy_changes_only_what_it_names(shelf, tmp_path):
    (path := tmp_path / "policy.yaml").write_text(
        "at_most: {raw_flip_rate: 0, flip_rate: 0}\nat_least: {questions: 41}"
    )
    result = Gate(load_policy(path)).promote(shelf.add(shelf.label_records(0, 40))).dump()
    assert failures(result) == {"at_most.raw_flip_rate", "at_least.questions"}
    path.write_text("overall:\nat_least: {accuracy: 0.5}")
    with pytest.raises(InputError, match="`overall` is empty"):
        load_policy(path)
    path.write_text("per_task: off\nchecks: Off")
    assert (load_policy(path).per_task.nll, load_policy(path).checks) == (None, [])
    path.write_text("at_least: {acuracy: 0.9}")
    with pytest.raises(InputError, match="Did you mean 'accuracy'"):
        load_policy(path)


@pytest.mark.parametrize("calls_made", range(4))
def test_an_interrupted_move_leaves_a_whole_version_and_a_true_history(shelf, monkeypatch, calls_made):
    first, second, third = (shelf.add() for _ in range(3))
    move(shelf, first, None)
    with monkeypatch.context() as patch:
        left = iter(range(calls_made))
        for name in ("set_registered_model_tag", "set_registered_model_alias"):

            def call(*arguments, real=getattr(shelf.registry.client, name)):  # noqa: B008
                if next(left, None) is None:
                    raise KeyboardInterrupt
                real(*arguments)

            patch.setattr(shelf.registry.client, name, call)
        with pytest.raises(KeyboardInterrupt):
            move(shelf, second, 1)
            raise KeyboardInterrupt
    held = [first, second][: 1 + (calls_made >= 2)]
    assert shelf.champion() == held[-1]
    assert Aliases(shelf.registry, shelf.name).is_on_record("champion")
    move(shelf, third, len(held))
    assert [roll_back(shelf) for _ in held] == held[::-1]


def test_a_move_made_elsewhere_is_noticed_and_can_be_undone(shelf, mlflow):
    first, second, _ = (shelf.add() for _ in range(3))
    move(shelf, first, None)
    mlflow.set_registered_model_alias(shelf.name, "champion", "3")
    assert not Aliases(shelf.registry, shelf.name).is_on_record("champion")
    with pytest.raises(BranchwiseError, match="moved to version 3 meanwhile"):
        move(shelf, second, 1)
    assert roll_back(shelf) == first


def test_a_damaged_version_is_neither_forced_nor_rolled_back_to(shelf, mlflow):
    uris = [shelf.add() for _ in range(4)]
    for number, uri in enumerate(uris):
        move(shelf, uri, number or None)
    mlflow.delete_model_version(shelf.name, "3")
    shelf.registry.fetch(version := shelf.registry.resolve(uris[1]))
    head = Path(version.source.removeprefix("file://")) / "head.safetensors"
    head.chmod(0o644)
    head.write_bytes(head.read_bytes()[:-4] + b"\0\0\0\0")
    with pytest.raises(InputError, match=r"head\.safetensors has changed"):
        promote(version.uri, force=True, reason="a drill")
    assert roll_back(shelf) == uris[0]


def test_recalibrating_makes_a_new_version_that_can_be_promoted(shelf, tmp_path):
    records = shelf.label_records(0, 80)
    first = shelf.add(records[:40], temperature=None, trained_on=records[-1:])
    with pytest.raises(InputError, match="trained on 1 of these 40"):
        calibrate.calibrate(first, write_records(tmp_path / "data.jsonl", records[40:]))
    second = calibrate.calibrate(first, write_records(tmp_path / "data.jsonl", records[35:-1])).dump()[
        "model"
    ]
    assert [shelf.registry.resolve(uri).temperature for uri in (first, second)] == pytest.approx(
        [1, 0.25], rel=1e-3
    )
    result = promote(second, is_dry_run=True)
    assert (result["passed"], result["promoted"], Aliases(shelf.registry, shelf.name).holders) == (
        True,
        False,
        {},
    )
    assert {"name": "at_least.questions", "passed": True, "detail": "35; the floor is 30."} in result["rules"]


def test_the_report_is_self_contained_and_users_text_stays_text(shelf, tmp_path):
    hostile = '</td></svg><script>alert(1)</script><img src="x" onerror="alert(1)">{{ 7 * 7 }}'
    question = {"type": "choice", "criteria": {hostile: None, f"{hostile}!": None}}
    records = [
        {
            "state": f"{hostile}{n // 2}",
            "task": hostile,
            "slices": [hostile],
            "questions": {hostile: question | {"label": label}},
        }
        for n, label in enumerate([*question["criteria"]] * 3)
    ]
    move(shelf, shelf.add(), None)
    result = evaluated(
        shelf.add(seed=1), write_records(tmp_path / "data.jsonl", records), tmp_path / "report", 5
    )
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(Path(result["report"]).read_text())
    assert not {"script", "img", "link"} & {name for name, _ in tags}
    assert not {"src", "href", "onerror"} & {key for _, attributes in tags for key, _ in attributes}
    assert "".join(texts).count(hostile) > 10
    titles = (
        "refused by the gate",
        "Reliability",
        "Risk against",
        "Choosing a threshold",
        "Precision",
        "Confusions",
        "records a second",
        "Checks",
        "confident errors",
        "Against the champion",
    )
    assert all(title in "".join(texts) for title in titles)


def test_repeating_a_finished_run_does_not_undo_a_rollback(shelf):
    first, second = shelf.add(), shelf.add()
    point(first)

    def finish_the_run():
        champion = find_champion(shelf.registry, shelf.name, "champion")
        verdict = Verdict(model=second, champion=champion.uri, passed=True, rules=[], notes=[])
        promote_once(shelf.registry, shelf.registry.resolve(second), verdict, "champion", "It passed.")

    finish_the_run()
    assert shelf.champion() == second
    Aliases(shelf.registry, shelf.name).roll_back("champion", None)
    finish_the_run()
    assert shelf.champion() == first


def test_a_canary_that_answers_passes_the_gate_first(shelf, capsys, tmp_path):
    records = shelf.label_records(0, 40)
    point(holder := shelf.add(records))
    worse, equal = shelf.add(records, seed=1), shelf.add()

    def start(*arguments):
        command(capsys, "models", "canary", *arguments)
        return Aliases(shelf.registry, shelf.name).canary("champion")

    (policy := tmp_path / "policy.yaml").write_text("at_least: {questions: 41}")
    with pytest.raises(BranchwiseError, match=r"(?s)at_least\.questions.*overall\.accuracy.*as a canary"):
        start(worse, "--policy", policy)
    with pytest.raises(InputError, match="needs a --reason"):
        start(worse, "--force")
    assert Aliases(shelf.registry, shelf.name).canary("champion") is None
    assert start(worse, "--shadow").is_shadow
    forced = start(worse, "--force", "--reason", "a drill")
    assert (forced.version, forced.is_shadow, forced.reason) == (2, False, "a drill")
    assert any(rule.startswith("overall.accuracy") for rule in forced.failed_rules)

    passed = start(equal, "--data", write_records(tmp_path / "data.jsonl", records))
    assert (passed.version, passed.failed_rules, shelf.champion()) == (3, [], holder)


def test_stopping_a_canary_by_its_alias_leaves_the_champions_alone(shelf, capsys):
    holder, tried = shelf.add(), shelf.add()
    for alias in ("champion", "staging"):
        point(holder, alias)
        command(capsys, "models", "canary", tried, "--alias", alias, "--shadow")
    assert command(capsys, "models", "canary", f"models:/{shelf.name}@staging", "--stop") == {
        "stopped": tried
    }
    aliases = Aliases(shelf.registry, shelf.name)
    assert (aliases.canary("staging"), aliases.canary("champion").version) == (None, 2)
