"""Numbers, categories and dates become features, however they are spelled, and texts stay texts."""

import json
import random
from datetime import date, datetime, timedelta

import pandas
import pytest
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from branchwise.model.columns import StateColumn, find_columns, split_state

PLANS = ["Month to month", "One year", "Two years"]


def draw_states(count, start=date(2022, 1, 1), seed=0):
    rng = random.Random(seed)
    return [
        {
            "said": f"Order {rng.random()} is late.",
            "age": rng.randrange(18, 80),
            "amount": round(rng.lognormvariate(4, 1), 2),
            "plan": rng.choice(PLANS),
            "member": rng.random() < 0.5,
            "opened": str(start + timedelta(rng.randrange(700))),
        }
        for _ in range(count)
    ]


STATES = draw_states(600)
COLUMNS = find_columns([*STATES, "a text", ["a turn"], {"other": [1]}])
STATE = {
    "said": "Late.",
    "age": 22,
    "amount": 1234.5,
    "plan": "One year",
    "member": True,
    "opened": "2023-04-06",
}


@pytest.mark.parametrize("count", [30, 600])
def test_each_key_gets_its_kind_and_no_text_is_stored(count):
    columns = find_columns(STATES[:count])
    kinds = {"age": "number", "amount": "number", "plan": "category", "member": "number", "opened": "date"}
    assert {key: column.kind for key, column in columns.items()} == kinds
    stored = json.dumps({key: column.model_dump() for key, column in columns.items()})
    assert "year" not in stored.lower()
    assert {key: StateColumn(**column) for key, column in json.loads(stored).items()} == columns


@pytest.mark.parametrize(
    ("key", "texts"),
    [
        ("x", ["Where is my router?", "Send an invoice for it.", "The lamp is broken"] * 100),
        ("x", ["reset my password", "cancel my order", "wake me"] * 100),
        ("x", [f"{verb} {thing} today" for verb in ("play", "stop") for thing in "abcdefg"] * 20),
        ("x", ["我的包裹还没到", "请给我退款好吗", "怎么修改收货地址"] * 100),
        ("x", [f"word{n % 25}" for n in range(30)]),
        ("subject", ["Refund", "Invoice"] * 100),
    ],
)
def test_a_text_is_no_category_however_short_or_repeated(key, texts):
    assert list(find_columns([{key: text, "n": 1} for text in texts])) == ["n"]


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        ("age", [22, 22.0, "22", " 22.0 ", "2.2e1"]),
        ("amount", [1234.5, "1234.50", "$1,234.50", "1.234,5", "1 234.5"]),
        ("plan", ["One year", " one  YEAR"]),
        ("member", [True, "TRUE", "Yes", 1, "1.0"]),
        ("age", [None, "", " ", float("nan"), "N/A", pandas.NA, pandas.NaT]),
        (
            "opened",
            [
                *("2023-04-06", "2023/4/6", "2023-04-06T00:00:00", "2023-04-07T00:30+02:00", "4/6/2023"),
                *("6 April 2023", "April 6th, 2023", "06/Apr/23 3:04 PM", "Thu, 06 Apr 2023 10:00:00 GMT"),
                *(date(2023, 4, 6), pandas.Timestamp("2023-04-06"), 1680739200, 1680739200000),
            ],
        ),
    ],
)
def test_spellings_and_the_order_of_keys_change_nothing(key, spellings):
    expected = split_state(STATE | {key: spellings[0]}, COLUMNS)
    assert expected[0] == {"said": "Late."}
    for spelling in spellings:
        state = dict(reversed((STATE | {key: spelling}).items()))
        assert split_state(state, dict(reversed(COLUMNS.items()))) == expected, spelling


def test_a_key_that_is_left_out_is_an_empty_cell():
    without = {key: value for key, value in STATE.items() if key != "age"}
    assert (
        split_state(without, COLUMNS)
        == split_state(STATE | {"age": ""}, COLUMNS)
        != split_state(STATE, COLUMNS)
    )


def test_a_text_beside_columns_is_missing_alike_whether_empty_null_or_left_out():
    without = {key: value for key, value in STATE.items() if key != "said"}
    for blank in ("", None):
        assert split_state(STATE | {"said": blank}, COLUMNS) == split_state(without, COLUMNS)


def test_a_column_keeps_its_own_order_of_day_and_month_and_its_decimal_mark():
    times = [datetime(2023, 1, 1) + timedelta(hours=37 * n) for n in range(60)]
    german = [{"at": f"{time:%d.%m.%Y %H:%M}", "sum": f"{n}.250,5"} for n, time in enumerate(times, start=1)]
    plain = [{"at": time.isoformat(), "sum": 1000 * n + 250.5} for n, time in enumerate(times, start=1)]
    columns = find_columns(german)
    expected = [split_state(state, find_columns(plain)) for state in plain]
    assert "at:hour=13" in expected[1][1]
    for states in (german, plain):
        assert [split_state(state, columns) for state in states] == expected


@pytest.mark.parametrize(
    "odd",
    [
        {"age": "about forty"},
        {"age": 10**59 * 10**59},
        {"opened": "2023-02-30"},
        {"plan": ["a"]},
        {"plan": "a " * 99},
    ],
)
def test_a_value_of_another_kind_stays_in_the_prose(odd):
    assert split_state(STATE | odd, COLUMNS)[0] == {"said": "Late.", **odd}
    assert split_state("Late.", COLUMNS) == ("Late.", {})


def test_features_are_bounded_and_later_dates_are_like_the_last():
    _, features = split_state(STATE | {"amount": 1e30, "opened": "2031-01-01"}, COLUMNS)
    assert max(map(abs, features.values())) == 3 and features["opened:time"] == 1


def test_a_regression_learns_a_band_a_cross_and_a_weekend_and_holds_in_later_years():
    def decide(state):
        is_weekend = date.fromisoformat(state["opened"]).weekday() > 4
        return is_weekend or 30 < state["age"] < 45 or (state["member"] and state["plan"] == PLANS[0])

    later = draw_states(300, date(2025, 1, 1), seed=1)
    rows = (
        DictVectorizer().fit_transform(split_state(state, COLUMNS)[1] for state in STATES + later).toarray()
    )
    model = LogisticRegression(C=10).fit(rows[:600], list(map(decide, STATES)))
    assert model.score(rows[600:], list(map(decide, later))) > 0.93
