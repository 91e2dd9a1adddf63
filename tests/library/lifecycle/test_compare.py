"""`models compare`, on versions of which one is right by definition."""

import csv

import pytest

from answers import write_records
from branchwise import Decider, InputError
from branchwise_cli.main import branchwise
from calling import command


def test_the_figures_are_paired_and_every_changed_answer_is_listed(shelf, tmp_path, capsys):
    records = shelf.label_records(0, 80)
    for record in records:
        record["state"] = f"={record['state']}"
    right = Decider.load(shelf.add(seed=0)).decide_many(records)
    for record, response in zip(records, right, strict=True):
        record["questions"]["q"]["label"] = response["answers"]["q"]["choice"]
    first = shelf.add(records[:50], seed=1, trained_on=records[70:])
    second = shelf.add(records[30:], seed=0)
    answers = Decider.load(first).decide_many(records[:70])
    wrong = {
        record["state"]
        for record, response in zip(records[:70], answers, strict=True)
        if response["answers"]["q"]["choice"] != record["questions"]["q"]["label"]
    }

    result = command(capsys, "models", "compare", first, second, "--out", tmp_path / "changed.csv")
    figures = result["by_question"]["q"]
    assert (result["trained_on"], figures["questions"], figures["second"]["accuracy"]) == (10, 70, 1)
    assert (figures["changed"], figures["fixed"], figures["broken"]) == (len(wrong), len(wrong), 0)
    assert 0 < figures["intervals"]["accuracy"][0] < len(wrong) / 70 < figures["intervals"]["accuracy"][1]
    assert {(row["change"], row["state"]) for row in result["changes"]} == {("fixed", each) for each in wrong}
    with (tmp_path / "changed.csv").open(encoding="utf-8-sig") as file:
        assert {row["state"] for row in csv.DictReader(file)} == {f"'{state}" for state in wrong}

    data = str(write_records(tmp_path / "data.jsonl", records))
    branchwise(["models", "compare", second, first, data], standalone_mode=False)
    printed = capsys.readouterr().out
    assert "broken" in printed and printed.endswith(
        "A is right more often, by more than chance would explain.\n"
    )


def test_with_no_records_it_asks_for_some(shelf, capsys):
    with pytest.raises(InputError, match="Give DATA"):
        command(capsys, "models", "compare", shelf.add(), shelf.add(seed=1))
