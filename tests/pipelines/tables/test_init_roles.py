"""`init` keeps leaks out of the state and counts out of the questions, and nothing else."""

import json
import random

import pytest

from branchwise import InputError
from shown import start_records

TEAMS = ["billing", "delivery", "account"]
ROWS = range(60)


def team(n):
    return TEAMS[n % 3]


def story(n):
    return f"Something went wrong with my order number {n}."


@pytest.fixture
def first(tmp_path):
    def first(chosen=(), /, **columns):
        rows = [{name: make(n) for name, make in columns.items()} for n in ROWS]
        return start_records(tmp_path, {"t.json": json.dumps(rows)}, labels=chosen)[0]

    return first


LEAKS = {
    "detail": lambda n: f"Finer kind {n % 12} of matter" + ", with a very long name" * 6 * (n % 12 == 3),
    "kind_description": lambda n: f"Everything that has to do with desk {n % 3}. " * 4,
    "team description": lambda n: f"Matters of the kind {n % 6} go here. " * 5,
    "picked": lambda n: f"I have the trouble {n % 9} on the list. " * (1 + 4 * (n % 9 == 1)),
    "path": lambda n: f"Support > {team(n).title()} > case number {n} of this year",
    "routing": lambda n: f"Sent on to the desk {n % 3} by the nightly rule, as usual" * (1 + n % 2 * 2),
    "mostly": lambda n: ("Other matters" if n < 3 else f"Finer kind {n % 9} of matter ") * 9,
    "memo": lambda n: f"Money sent back under the reference {n}" * (n % 3 == 0),
}


@pytest.mark.parametrize("labels", [[], ["team"]])
@pytest.mark.parametrize("name", LEAKS)
def test_a_column_that_gives_a_label_away_stays_out_of_the_state(first, name, labels):
    assert first(labels, **{name: LEAKS[name]}, narrative=story, team=team).state == story(0)


TEXTS = {
    "subject": lambda n: f"Re: my order {n % 42}",
    "premise": lambda n: f"A man walks down the road to house {n % 42} of the town.",
    "opening": lambda n: f"I have a {team(n)} problem, as I said on day {n}.",
    "headline": lambda n: f"Order {n} goes missing on its way north",
    "occasion": lambda n: f"Finer kind {n % 11} of matter which any team may get " * 3,
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_real_text_stays_however_well_it_predicts(first, name):
    assert list(first(**{name: TEXTS[name]}, narrative=story, team=team).state) == [name, "narrative"]


def test_the_only_text_stays_even_if_it_repeats(first):
    def said(n):
        return f"please look into {team(n)} matter {n % 6}"

    record = first(["team"], said=said, age=lambda n: n % 7 + 20, team=team)
    assert record.state == said(0)


COUNTS = {
    "likes": lambda n: n % 4,
    "reply_count": lambda n: n % 5 + 1,
    "attempts": lambda n: [1, 1, 2, 1, 3][n % 5],
    "num_links": lambda n: n % 2,
    "Number of calls": lambda n: n % 3 + 1,
    "rating_count": lambda n: n % 6,
    "Aufrufe": lambda n: [0, 0, 0, 1, 1, 2, 7, 0, 31, 1][n % 10],
    "public_metrics": lambda n: {"retweets": n % 3, "like_count": n % 4},
    "reactions": lambda n: {"up": n % 2 * 2, "heart": int(n % 5 == 0)},
}
QUESTIONS = {
    "stars": lambda n: n % 5 + 1,
    "overall": lambda n: n % 5 + 1,
    "Value of goods": lambda n: [1, 2, 4, 5][n % 4],
    "ratings": lambda n: {"food": n % 5},
    "sentiment": lambda n: n % 2 * 4 if n % 7 else 2,
    "stance": lambda n: n % 4 % 3,
    "has_links": lambda n: n % 2,
    "emotions": lambda n: {"joy": n % 2},
    "How happy are you with the agent?": lambda n: n % 5 + 1,
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_count_is_no_question(first, name):
    assert list(first(text=story, team=team, **{name: COUNTS[name]}).questions) == ["team"]


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_rating_or_a_numbered_class_is_a_question(first, name):
    assert len(first(text=story, team=team, **{name: QUESTIONS[name]}).questions) == 2


def test_a_count_is_a_question_only_if_named(first):
    with pytest.raises(InputError, match=r"no labels.*'likes'"):
        first(text=story, likes=COUNTS["likes"])
    assert first(["likes"], text=story, likes=COUNTS["likes"]).questions["likes"].criteria == list("0123")


def test_a_list_of_labels_is_asked_by_their_names(first):
    def labels(n):
        return [
            {"id": i, "color": f"f{i}a", "name": TEAMS[i], "default": i > 0, "description": f"About desk {i}"}
            for i in sorted({n % 3, n % 2})
        ]

    record = first(body=story, labels=labels, locked=lambda n: n % 4 == 0, comments=lambda n: n % 3)
    assert {name: question.label for name, question in record.questions.items()} == {
        f"labels_name_{name}": name == "billing" for name in TEAMS
    }


def test_a_table_with_no_text_is_read_by_its_columns_without_ids_and_leaks(first):
    def left(n):
        return n * 7 % 5 < 2

    def drawn(*values):
        return lambda n: random.Random(f"{values}{n}").choice(values)

    features = {
        "model": lambda n: f"Example {chr(65 + n % 26)}{chr(97 + n % 7)}",
        "joined": lambda n: f"2025-01-{n % 9 + 10}",
        "plan": drawn("Month to month", "One year"),
        "age": drawn(*range(20, 60)),
        "hours per week": drawn(20, 40),
        "income": lambda n: 30000 + n * 731,
        "calls": drawn(0, 1, 2),
    }
    others = {
        "row": lambda n: n,
        "CustomerId": lambda n: n * 13,
        "account number": lambda n: 10**7 + n * 9173,
        "voucher": lambda n: f"A/{n * 3}",
        "Name": lambda n: f"Example, Mr. {chr(65 + n % 26)}{chr(97 + n % 7)}",
        "agent": drawn("Ada", "Bo"),
        "currency": lambda n: "EUR",
        "outcome": lambda n: ["stayed", "gone"][left(n)],
        "exit fee": lambda n: n + 0.5 if left(n) else None,
    }
    assert list(first(["left"], **features, **others, left=left).state) == list(features)
    numbers = {name: features[name] for name in ("age", "income")}
    assert list(first(**numbers, target=left).state) == list(numbers)
    assert first(["left"], **features, command=lambda n: f"wake me at {n}", left=left).state == "wake me at 0"
