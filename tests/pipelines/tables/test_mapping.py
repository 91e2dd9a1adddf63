"""What a source's keys make of a row."""

import json

import pytest

from branchwise import InputError
from branchwise.rows.values import moment, number
from shown import make_records

NOUL = {"type": "noul", "instructions": "So?"}
ABC = {"type": "choice", "criteria": ["a", "b", "c"]}
LEVELS = {"type": "score", "criteria": ["low", "mid", "high"]}
TURNS = [{"who": "user", "says": "hi"}, {"who": "tool", "says": None}, {"who": "bot", "says": "DONE"}]


@pytest.fixture
def records(tmp_path):
    def records(rows, question=NOUL | {"label": "y"}, recipe={}, **source):  # noqa: B006
        lines = "\n".join(json.dumps({"text": "words", "y": True} | row) for row in rows)
        source = {"state": "text", "questions": {"q": question}} | source
        return make_records(tmp_path, {"rows.jsonl": lines}, source, **recipe)

    return records


@pytest.mark.parametrize(
    ("source", "state"),
    [
        ({"state": "{Title}: {text} {{ok}} {blank}"}, "{text}: words {ok}"),
        ({"state": ["text", "n", "blank"]}, {"text": "words", "n": "7", "blank": ""}),
        ({"state": {"first": "log.0.says", "both": "{n}/{a.b}"}}, {"first": "hi", "both": "7/dotted"}),
        ({"state": "n"}, "7"),
        ({"state": None, "turns": "log"}, TURNS),
        ({"state": None, "turns": "log_text"}, TURNS),
        ({"turns": {"column": "log", "text": "says"}}, ["words", "hi", "DONE"]),
        (
            {
                "state": None,
                "turns": {"column": "log", "text": "{who}: {says}", "where": {"says": {"none_of": "done"}}},
            },
            ["user: hi", "tool:"],
        ),
    ],
)
def test_states(records, source, state):
    row = {
        "title": "{text}",
        "n": 7,
        "blank": None,
        "a.b": "dotted",
        "log": TURNS,
        "log_text": json.dumps(TURNS),
    }
    assert records([row], **source)[0].state == state


@pytest.mark.parametrize(
    ("question", "values", "labels"),
    [
        (ABC | {"label_map": {"1": "a", "Old": "b"}}, [1.0, "OLD", "c"], ["a", "b", "c"]),
        (ABC | {"positions_from": 1}, [1, "3"], ["a", "c"]),
        (LEVELS | {"positions_from": 1}, [1, 3], [0, 2]),
        (LEVELS | {"bins": [0, 1000]}, [-0.1, 0, "999,5", "1,000.0", "1 000"], [0, 1, 1, 2, 2]),
        (NOUL | {"bins": [0.5]}, [0.49, 0.5], [False, True]),
        (
            NOUL | {"positive": ["spam", "junk"]},
            ["Spam", "ham", ["x", "junk"], ["x"]],
            [True, False, True, False],
        ),
        (NOUL | {"positive": "[a]"}, ['["x", "[a]"]', "[a]", "[]", []], [True, True, False, False]),
        (NOUL | {"positive": "spam", "label_separator": ";"}, ["ham; spam", "ham;x"], [True, False]),
        (NOUL, ["Yes", "WAHR", 1, "0.0", False], [True, True, True, False, False]),
    ],
)
def test_labels(records, question, values, labels):
    found = records([{"y": value} for value in values], question | {"label": "y"})
    assert [record.questions["q"].label for record in found] == labels


def test_options_come_from_the_mapped_labels_of_usable_rows(records):
    rows = [{"y": "refund"}, {"y": "post"}, {"y": "pay"}, {"y": "test"}, {"y": "total", "text": ""}]
    question = {"type": "choice", "label": "y", "label_map": {"refund": "pay"}}
    found = records(rows, question, {"tolerated_rejects": 0.5}, where={"y": {"none_of": "test"}})
    assert [list(record.questions["q"].criteria) for record in found] == [["pay", "post"]] * 3


@pytest.mark.parametrize(
    ("keys", "row", "criteria", "label"),
    [
        ({"criteria_from": "o"}, {"o": ["z", "x"], "y": "X"}, {"z": None, "x": None}, "x"),
        ({"criteria_from": "o"}, {"o": '{"z": "last", "x": null}', "y": "z"}, {"z": "last", "x": None}, "z"),
        ({"criteria_from": ["A", "B"]}, {"A": "z", "B": "x", "y": "b"}, {"z": None, "x": None}, "x"),
        ({"criteria_from": "o", "positions_from": 0}, {"o": [1, 0], "y": 0}, {"1": None, "0": None}, "1"),
        (
            {"criteria_from": ["a", "b", "c", "d"], "positions_from": 0, "label_map": {"C": "2"}},
            {"a": "same", "b": "same", "c": "odd", "d": "", "y": "c"},
            {"same": None, "odd": None},
            "odd",
        ),
    ],
)
def test_a_row_brings_its_own_question_and_options(records, keys, row, criteria, label):
    (record,) = records([row], {"type": "choice", "instructions_from": "{text}?", "label": "y", **keys})
    question = record.questions["q"]
    assert (question.instructions, question.label) == ("words?", label)
    assert list(question.criteria.items()) == list(criteria.items())


@pytest.mark.parametrize(
    ("question", "row", "distribution"),
    [
        (ABC | {"votes": "v"}, {"v": [1, 0, 3]}, [0.25, 0, 0.75]),
        (ABC | {"votes": "v"}, {"v": '{"C": 3, "a": 1}'}, [0.25, 0, 0.75]),
        (ABC | {"votes": ["v", "w", "x"]}, {"v": "1", "w": "", "x": 3}, [0.25, 0, 0.75]),
        ({"type": "choice", "votes": {"b": "w", "a": "v"}}, {"v": "TRUE", "w": 3}, [0.75, 0.25]),
        ({"type": "choice", "votes": "v"}, {"v": {"z": 1, "m": 3}}, [0.75, 0.25]),
        (NOUL | {"votes": "v"}, {"v": "0,25"}, [0.75, 0.25]),
        (NOUL | {"votes": {"yes": "v", "no": "w"}}, {"v": 1, "w": 3}, [0.75, 0.25]),
        (
            LEVELS | {"raters": ["v", "w", "x"], "bins": [2, 4]},
            {"v": 1, "w": "", "x": 5},
            [0.5, 0, 0.5],
        ),
    ],
)
def test_soft_targets(records, question, row, distribution):
    assert records([row], question)[0].questions["q"].distribution() == distribution


def test_each_rater_has_one_vote_wherever_the_row_is(records):
    marks = [("p", 1, 1), ("q", 0, 1), ("p", 1, 0)]
    rows = [{"text": text, "a": a, "b": b} for text, a, b in marks]
    found = records(rows, {"type": "choice", "votes": ["a", "b"]}, one_row_per_rater=True)
    assert [(r.state, r.questions["q"].distribution()) for r in found] == [("p", [0.75, 0.25]), ("q", [0, 1])]


def test_an_optional_question_is_asked_only_where_it_has_an_answer(records):
    questions = {"q": NOUL | {"label": "y"}, "r": NOUL | {"label": "z", "optional": True}}
    found = records([{"z": "no"}, {"z": " "}, {}], questions=questions)
    assert [list(record.questions) for record in found] == [["q", "r"], ["q"], ["q"]]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"k": "EN"}, "a"),
        ({"k": ["en", "de"], "n": {"at_least": 2}}, "b"),
        ({"k": {"none_of": ""}}, "ab"),
        ({"k": None}, "c"),
        ({"n": {"at_most": 1}}, "a"),
        ({"n": "true"}, "a"),
        ({"text": {"matches": "[bc]"}}, "bc"),
    ],
)
def test_filters(records, where, kept):
    rows = [
        {"text": "a", "k": "en", "n": 1},
        {"text": "b", "k": "de", "n": 2},
        {"text": "c", "k": "", "n": None},
    ]
    assert "".join(record.state for record in records(rows, where=where)) == kept


@pytest.mark.parametrize(
    ("question", "values", "message"),
    [
        (LEVELS | {"label": "y"}, [1, 2], "`positions_from`"),
        (LEVELS | {"label": "y", "bins": [2, 9]}, ["1.200", "3,5"], "`decimal`"),
        (NOUL | {"raters": ["y", "yy"]}, [1, 0], "no row has the column 'yy'"),
    ],
)
def test_a_mistake_that_no_single_row_shows(records, question, values, message):
    with pytest.raises(InputError, match=f"sources.0: .*{message}"):
        records([{"y": value} for value in values], question)


def test_a_key_that_some_rows_or_turns_lack_is_blank(records):
    rows = [{"subject": "s", "status": "spam"}, {"subject": "t"}, {}]
    found = records(rows, state=["subject", "text"], where={"status": {"none_of": "spam"}})
    assert [record.state["subject"] for record in found] == ["t", ""]
    turns = {"column": "log", "text": "{says}{calls}"}
    assert records([{"log": [{"says": "a"}, {"calls": "b"}]}], state=None, turns=turns)[0].state == ["a", "b"]
    with pytest.raises(InputError, match="no turn in column 'log' has the field 'calls'"):
        records([{"log": [{"says": "a"}]}], turns=turns)


def test_labelled_records_can_be_filtered_on_a_field_that_some_lack(tmp_path):
    record = {"state": "a", "questions": {"q": NOUL | {"label": True}}}
    lines = "\n".join(map(json.dumps, [record, record | {"task": "old"}]))
    assert [
        r.task for r in make_records(tmp_path, {"r.jsonl": lines}, {"where": {"task": {"none_of": "old"}}})
    ] == ["t"]


def test_group_time_weight_and_slices(records):
    row = {"customer": 12, "on": "4 March 2025", "w": "2,5", "plan": "free"}
    (record,) = records([row], group="c{customer}", time="on", weight="w", slices="plan", task="own")
    assert (record.group, record.time, record.weight) == ("c12", "2025-03-04T00:00:00+00:00", 2.5)
    assert (record.slices, record.task) == ({"plan": "free"}, "own")
    assert records([row], weight="0.5")[0].weight == 0.5


def test_a_function_changes_drops_or_rejects_rows(records, tmp_path):
    (tmp_path / "own.py").write_text(
        "def invert(row):\n    if row['n'] != 2:\n        return row | {'text': 1 / row['n']}\n"
    )
    function = f"{tmp_path}/own.py:invert"
    assert [record.state for record in records([{"n": 4}, {"n": 2}], function=function)] == ["0.25"]
    with pytest.raises(InputError, match=r"line 1: invert\(\) raised ZeroDivisionError"):
        records([{"n": 0}], function=function)
    with pytest.raises(InputError, match="Did you mean 'invert'"):
        records([{}], function=function + "s")
    assert records([{}], function="copy:deepcopy")[0].state == "words"


def test_redaction_reaches_every_text_and_keeps_answers_and_groups_apart(records):
    redact = {"redact": {"EMAIL": r"\w+@example\.com", "PHONE": r"\d{9}"}}
    rows = [
        {
            "text": {"ann@example.com": ["mail bo@example.com", 123456789]},
            "o": ["a@example.com", "b@example.com"],
        }
        | {"y": "b@example.com", "who": who}
        for who in ("c@example.com", "d@example.com")
    ]
    question = {"type": "choice", "instructions_from": "who", "criteria_from": "o", "label": "y"}
    first, second = records(rows, question, redact, group="who", slices="who")
    assert "@" not in first.as_json()
    assert first.state == {"[EMAIL]": ["mail [EMAIL]", "[PHONE]"]}
    assert first.questions["q"].distribution() == [0, 1]
    assert first.group != second.group
    with pytest.raises(InputError, match=r"holds '\[EMAIL\]'"):
        records([{"y": "e@example.com"}], recipe=redact)


@pytest.mark.parametrize(
    ("question", "row", "message"),
    [
        (LEVELS | {"label": "y", "bins": [1, 2]}, {"y": "1,234"}, "`decimal`"),
        (LEVELS | {"label": "y", "bins": [1, 2]}, {"y": "inf"}, "not a number"),
        (LEVELS | {"label": "y"}, {"y": 3}, "from 0 to 2.*`positions_from`"),
        (ABC | {"label": "y"}, {"y": ["a", "b"]}, "several labels.*`tags`"),
        (ABC | {"label": "y"}, {"y": None}, "`optional: true`"),
        (ABC | {"votes": "y"}, {"y": [1, 2]}, "must hold 3 counts"),
        (ABC | {"votes": "y"}, {"y": [1, -2, 3]}, "negative"),
        (ABC | {"votes": "y"}, {"y": [0, 0, 0]}, "no votes"),
        (NOUL | {"label": "y", "positive": "spam"}, {"y": "ham, spam"}, "`label_separator`"),
        (
            {"type": "choice", "criteria_from": ["A", "B"], "label": "y"},
            {"A": "B", "B": "C", "y": "B"},
            "names both",
        ),
        (NOUL | {"votes": "y"}, {"y": 7}, "share of yes"),
        ({"type": "choice", "criteria_from": "o", "label": "y"}, {"o": "['a']"}, "as JSON"),
        ({"type": "choice", "criteria_from": "o", "label": "y"}, {"o": ["", "a"]}, "option 1 of 2 is empty"),
    ],
)
def test_a_bad_row_says_what_settles_it(records, question, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        records([row], question)


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ("1.234", None, 1.234),
        ("1.234", ",", 1234),
        ("1,234", ".", 1234),
        ("1.234,5", None, 1234.5),
        ("0,125", None, 0.125),
        ("1e-3", None, 0.001),
        ("\uff11\uff0e\uff15", None, 1.5),
    ],
)
def test_numbers(text, decimal, value):
    assert number(text, "n", decimal, set()) == value


@pytest.mark.parametrize(
    "text",
    [
        "2025-03-14",
        "2025/03/14",
        "20250314",
        "202503140000",
        "14.03.2025",
        "3/14/25",
        "Mar 14, 2025",
        "1741910400",
        "1741910400000",
        "2025-03-14T01:00+01:00",
    ],
)
def test_dates(text):
    assert moment(text, "t", None).timestamp() == 1741910400


def test_a_date_is_never_guessed():
    assert [moment("03/04/2025", "t", day_first).month for day_first in (True, False)] == [4, 3]
    assert moment("2025/03/04", "t", True).month == moment("2025/03/24", "t", True).month == 3
    assert moment("13/04/2025", "t", True).month == moment("Sun 4-13-25 9:00", "t", False).month == 4
    for text, day_first in (("13/04/2025", False), ("13.4.25 09:00", False), ("Sun 04-13-2025", True)):
        with pytest.raises(InputError, match="says otherwise"):
            moment(text, "t", day_first)
    for text, message in {
        "03/04/2025": "`day_first`",
        "March 4": "not a date",
        "45000": "not a date",
        "14 Mar 2025 9:00 CST": "not a date",
    }.items():
        with pytest.raises(InputError, match=message):
            moment(text, "t", None)


@pytest.mark.parametrize("way", ["keep_start", "keep_end", "keep_both_ends"])
def test_shortening_keeps_the_chosen_ends_and_the_states_shape(records, backbone, way):
    long = f"red {'box ' * 5000}blue"
    states = [long, {"id": "7", "body": long}, ["red", *["a box"] * 900, "blue"], [long], "small"]
    recipe = {"backbone": str(backbone), "max_tokens": 120, "too_long": way}
    text, fields, turns, one_turn, short = (
        r.state for r in records([{"text": s} for s in states], recipe=recipe)
    )
    for kept in (text, fields["body"], " ".join(turns), *one_turn):
        assert (kept.startswith("red"), kept.endswith("blue")) == (way != "keep_end", way != "keep_start")
        assert 50 < len(kept.split()) < 120
    assert (fields["id"], short, set(turns) <= set(states[2])) == ("7", "small", True)
    with pytest.raises(InputError, match="no room for a state"):
        records([{}], recipe=recipe | {"max_tokens": 5})
