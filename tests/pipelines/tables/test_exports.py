"""`init` on made-up exports, each in the format that its tool documents."""

import json
import uuid
from pathlib import Path

import pytest

from branchwise import InputError
from branchwise_pipelines.recipe.load import load_recipe
from shown import shown, start_records, table

TEAMS = ["refunds", "delivery", "account"]
ROWS = [(f"Please look into order {n}, as it went wrong", TEAMS[n % 3]) for n in range(18)]
UNLABELLED = "Nobody has looked at this one yet"
PEOPLE = ["Kim Example", "Lee Sample"]


def wrong(team):
    return TEAMS[TEAMS.index(team) - 1]


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def each(make, unlabelled=True):
    """A row for each text, and then one that has no label."""
    return [make(n, *row) for n, row in enumerate([*ROWS, *[(UNLABELLED, None)] * unlabelled])]


def uid(n):
    return str(uuid.UUID(int=n + 2**127))


def choice(name, *picked):
    value = {"choices": list(picked)}
    return {
        "id": "r1",
        "from_name": name,
        "to_name": "text",
        "type": "choices",
        "origin": "manual",
        "value": value,
    }


def label_studio(n, text, team):
    stamp = f"2026-03-0{n % 2 + 1}T10:00:00.000Z"
    answer = {"id": n, "completed_by": n % 2, "was_cancelled": False, "ground_truth": n % 2 == 0}
    answer |= {"created_at": stamp, "lead_time": n % 3 + 0.5, "result": [choice("topic", team)]}
    skipped = answer | {"was_cancelled": True, "result": []}
    annotations = [skipped] * (n % 4 == 1) + [answer] * bool(team)
    prediction = {"model_version": "v1", "score": 0.5, "result": [choice("topic", wrong(team or TEAMS[0]))]}
    return {
        "id": n,
        "annotations": annotations,
        "predictions": [prediction],
        "drafts": [],
        "data": {"text": text},
        "meta": {},
        "total_annotations": len(annotations),
        "cancelled_annotations": int(n % 4 == 1),
        "project": 1,
        "updated_by": n % 2,
    }


def label_studio_table(n, text, team):
    who, when = f"person{n % 2}@example.com", f"2026-03-0{n % 2 + 1}T10:00:00Z"
    return {
        "annotation_id": n,
        "annotator": who,
        "created_at": when,
        "id": n,
        "lead_time": n % 2,
        "text": text,
        "topic": team,
    }


def argilla(n, text, team):
    return {
        "id": uid(n),
        "fields": {"text": text},
        "metadata": {"source": "ab"[n % 2]},
        "suggestions": {"topic": {"value": wrong(team or TEAMS[0]), "score": 0.5, "agent": "a model"}},
        "responses": {"topic": [{"value": team, "user_id": uid(n % 2)}]} if team else {},
        "status": "completed" if team else "pending",
        "_server_id": uid(n),
    }


def argilla_flat(n, text, team):
    people = [uid(0), uid(1)][: 1 + n % 2] if team else []
    return {
        "id": uid(n),
        "status": "completed" if team else "pending",
        "text": text,
        "topic.responses": [team, wrong(team)][: len(people)] if team else None,
        "topic.responses.users": people,
        "topic.responses.status": ["submitted"] * len(people),
        "topic.suggestion": wrong(team or TEAMS[0]),
        "topic.suggestion.score": 0.5,
    }


def argilla_feedback(n, text, team):
    answers = [{"user_id": uid(1), "value": wrong(team or TEAMS[0]), "status": "discarded"}] * (n % 2)
    answers += [{"user_id": uid(0), "value": team, "status": "submitted"}] * bool(team)
    return {"text": text, "topic": answers, "topic-suggestion": wrong(team or TEAMS[0]), "external_id": None}


def argilla_1(n, text, team):
    return {
        "text": text,
        "inputs": {"text": text},
        "prediction": [{"label": wrong(team or TEAMS[0]), "score": 0.9}],
        "prediction_agent": "a model",
        "annotation": team,
        "annotation_agent": PEOPLE[n % 2],
        "multi_label": False,
        "status": "Validated" if team else "Default",
    }


def prodigy(n, text, team):
    return {
        "text": text,
        "options": [{"id": name, "text": f"About {name}"} for name in TEAMS],
        "_input_hash": n,
        "_view_id": "choice",
        "config": {"choice_style": "single"},
        "accept": [team or TEAMS[0]],
        "answer": "accept" if team else "ignore",
        "_timestamp": 1772000000 + n % 2,
        "_annotator_id": f"set-{n % 2}",
    }


def chat(n, text, team):
    system = [{"role": "system", "content": "Name the team that should answer."}] * (n % 2)
    reply = [{"role": "assistant", "content": team, "weight": 1}] * bool(team)
    return {"messages": [*system, {"role": "user", "content": text}, *reply]}


def jira(n, text, team):
    who, when = PEOPLE[n % 2], f"0{n % 2 + 1}/Mar/26 9:10 AM"
    comment = f"{when};{uid(0)};This is one for {team}, so I moved it there"
    cells = [text, f"OPS-{n}", n, team, ["Done", "To Do"][n % 2], "OPS", "software", who, ["Done", ""][n % 2]]
    return [
        *cells,
        who,
        who,
        when,
        when,
        n % 2,
        "ab"[n % 2],
        "cd"[n % 2],
        who,
        comment,
        ["Done", "To Do"][n % 2],
    ]


JIRA = [
    "Summary",
    "Issue key",
    "Issue id",
    "Issue Type",
    "Status",
    "Project key",
    "Project type",
    "Project lead",
    "Resolution",
    "Assignee",
    "Reporter",
    "Created",
    "Due date",
    "Votes",
    "Labels",
    "Labels",
    "Custom field (Tester)",
    "Comment",
    "Status Category",
]
RASA = 'version: "3.1"\nnlu:\n- synonym: order\n  examples: |\n    - purchase\n' + "".join(
    f"- intent: {team}\n  examples: |\n    - {text.replace('order', '[order](thing)')}\n"
    for text, team in ROWS
)
TABLE = each(label_studio_table)

EXPORTS = {
    "label-studio.json": json.dumps(each(label_studio)),
    "label-studio-min.json": json.dumps(TABLE),
    "label-studio.csv": table([TABLE[0], *(row.values() for row in TABLE)]),
    "doccano.jsonl": lines(
        each(lambda n, text, team: {"id": n, "text": text, "label": [team] if team else [], "Comments": []})
    ),
    "doccano.csv": table([["id", "text", "label"], *each(lambda *row: row)]),
    "argilla.json": json.dumps(each(argilla)),
    "argilla-flat.jsonl": lines(each(argilla_flat)),
    "argilla-feedback.jsonl": lines(each(argilla_feedback)),
    "argilla-1.jsonl": lines(each(argilla_1)),
    "prodigy.jsonl": lines(each(prodigy)),
    "nlu.yml": RASA,
    "rasa.json": json.dumps(
        {
            "rasa_nlu_data": {
                "common_examples": [{"text": t, "intent": team, "entities": []} for t, team in ROWS]
            }
        }
    ),
    "chat.jsonl": lines(each(chat)),
    "chat-json-reply.jsonl": lines(
        each(lambda n, text, team: chat(n, text, team and json.dumps({"team": team})))
    ),
    "fasttext.train": "".join(f"__label__{team} {text}\n" for text, team in ROWS),
    "jira.csv": table([JIRA, *each(jira, unlabelled=False)]),
    "suggested.csv": table(
        [["text", "model_label", "predicted", "team"], *([t, wrong(y), wrong(y), y] for t, y in ROWS)]
    ),
    "splits.json": json.dumps({"train": ROWS[:12], "val": ROWS[12:15], "test": ROWS[15:]}),
    "unheard-of.jsonl": lines(
        {"doc": {"body": t}, "reviews": [{"judge": "x", "verdict": y}]} for t, y in ROWS
    ),
}


def pairs(records):
    return [(record.state, *(question.label for question in record.questions.values())) for record in records]


@pytest.mark.parametrize("name", EXPORTS)
def test_each_text_gets_the_label_that_a_person_gave_it_and_no_other_question(tmp_path, name):
    assert pairs(start_records(tmp_path, {name: EXPORTS[name]})) == ROWS


def test_label_studios_answers_are_found_in_any_order(tmp_path):
    tasks = each(label_studio, unlabelled=False)
    for n, task in enumerate(tasks):
        task["annotations"][-1]["result"].insert(
            n % 2, choice("extras", *["angry", "polite"][: 1 + n % 2], "x")
        )
    for record, (_, team) in zip(start_records(tmp_path, {"t.json": json.dumps(tasks)}), ROWS, strict=True):
        assert set(record.questions) == {"topic", "extras_angry", "extras_polite", "extras_x"}
        assert record.questions["topic"].label == team


@pytest.mark.parametrize("make", [label_studio, argilla, argilla_flat, argilla_1, chat])
def test_an_export_with_only_a_models_suggestions_has_no_labels(tmp_path, make):
    with pytest.raises(InputError, match="it has no labels"):
        start_records(
            tmp_path, {"t.json": json.dumps([make(n, text, None) for n, (text, _) in enumerate(ROWS)])}
        )


def test_a_long_chat_is_read_up_to_its_last_reply(tmp_path):
    opening = [
        {"role": "user", "content": "Hello there"},
        {"role": "assistant", "content": "How can I help?"},
    ]
    chats = [{"messages": opening * (n % 2) + chat(0, *row)["messages"]} for n, row in enumerate(ROWS)]
    expected = [(own["messages"][:-1], team) for own, (_, team) in zip(chats, ROWS, strict=True)]
    assert pairs(start_records(tmp_path, {"t.jsonl": lines(chats)})) == expected


def test_a_label_that_prodigy_put_to_a_person_is_asked_as_yes_or_no(tmp_path):
    answers = ["accept", "reject", "ignore", "accept"]
    rows = [
        {"text": ROWS[n][0], "label": TEAMS[n % 2], "answer": answers[n % 4], "score": 0.5} for n in range(4)
    ]
    asked = [
        (q.instructions, q.label)
        for r in start_records(tmp_path, {"t.jsonl": lines(rows)})
        for q in r.questions.values()
    ]
    assert asked == [
        ("Is it about refunds?", True),
        ("Is it about delivery?", False),
        ("Is it about delivery?", True),
    ]


def test_rasas_folder_gives_its_examples(tmp_path):
    files = {"bot/nlu.yml": RASA, "bot/a-rules.yml": "rules: []", "bot/notes.md": "a: ["}
    assert pairs(start_records(tmp_path, files, "bot")) == ROWS


@pytest.mark.parametrize("saved_as", ["parquet", "arrow"])
def test_a_hugging_face_folder_keeps_its_class_names_and_splits_and_not_its_withheld_labels(
    tmp_path, saved_as
):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=TEAMS))
    labelled = [{"text": text, "label": TEAMS.index(team)} for text, team in ROWS]
    rows = {
        "train": labelled[:12],
        "validation": labelled[12:],
        "test": [{"text": UNLABELLED, "label": -1}] * 3,
    }
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(own, features) for name, own in rows.items()}
    )
    if saved_as == "arrow":
        splits.save_to_disk(tmp_path / "data/hub")
    for name in rows if saved_as == "parquet" else ():
        splits[name].to_parquet(tmp_path / f"data/hub/data/{name}-00000-of-00001.parquet")
    assert pairs(start_records(tmp_path, {"hub/README.md": "About it"}, "hub")) == ROWS
    assert list(load_recipe(tmp_path / "recipe.yaml").sources[0].files) == ["train", "validation"]


SHARED = Path(__file__).parents[4] / "shared/inputs"
SIX = [["billing"], ["shipping"], ["login"]] * 2
IN_ORDER = ["b", "s", "l", "b", "s", "l", "bs", "bs", "bl", "ls", "b", "s"]
RIGHT_LABELS = {
    **dict.fromkeys(["label-studio.json", "label-studio-twice.json", "chat.jsonl", "fasttext.txt"], SIX),
    "paragraphs.csv": SIX,
    "doccano-hash.csv": [[tag in tags for tag in "bls"] for tags in IN_ORDER],
    "multi-hot.csv": [[tag in tags for tag in "bsl"] for tags in IN_ORDER],
    "multi-hot.jsonl": [[tag in tags for tag in "bsl"] for tags in IN_ORDER],
    "prodigy-teach.jsonl": [[line not in (1, 5, 9)] for line in range(1, 13) if line != 6],
    "hidden-test": [[n % 3 == 0] for n in range(9)],
    "jira.csv": [[["Bug", "Task", "Story"][n % 3], [2, 0, 1][n // 2 % 3]] for n in range(8)],
}


@pytest.mark.skipif(not SHARED.is_dir(), reason="the shared samples are not here")
def test_the_shared_samples(tmp_path):
    (tmp_path / "data").mkdir()
    for name, labels in RIGHT_LABELS.items():
        rows = pairs(start_records(tmp_path, {}, SHARED / name))
        assert rows[0][0].startswith("My card was charged"), name
        assert [list(row[1:]) for row in rows] == labels, name
    with pytest.raises(InputError, match="`label_separator`"):
        shown(load_recipe(SHARED / "doccano-hash-positive.yaml"))


@pytest.mark.skipif(not SHARED.is_dir(), reason="the shared samples are not here")
@pytest.mark.parametrize(
    ("name", "count", "second"),
    [
        ("complaints.csv", 6, {"product": "Mortgage", "issue": "Escrow"}),
        ("qualtrics.csv", 9, {"q2": "Price", "q3": False}),
        ("fasttext-commas.txt", 8, {"label_billing": True, "label_delivery": False, "label_login": False}),
        ("news", 6, {"label": "business"}),
        (
            "github-issues.json",
            10,
            {"labels_name_bug": False, "labels_name_documentation": False, "labels_name_enhancement": True},
        ),
    ],
)
def test_the_shared_samples_with_columns_or_rows_to_leave_out(tmp_path, name, count, second):
    (tmp_path / "data").mkdir()
    records = start_records(tmp_path, {}, SHARED / name)
    assert (len(records), {name: each.label for name, each in records[1].questions.items()}) == (
        count,
        second,
    )
    assert isinstance(records[1].state, str) or list(records[1].state) == ["title", "body"]


def test_a_taxonomy_is_a_choice_and_spans_are_no_question(tmp_path):
    tasks = each(label_studio, unlabelled=False)
    for n, (task, (_, team)) in enumerate(zip(tasks, ROWS, strict=True)):
        span = {"start": 0, "end": 6, "text": "ab"[n % 2], "labels": ["cd"[n % 2]]}
        task["annotations"][-1]["result"] = [
            choice("entities") | {"value": span},
            choice("topic") | {"value": {"taxonomy": [["Shop", team]]}},
        ]
    assert pairs(start_records(tmp_path, {"t.json": json.dumps(tasks)})) == [
        (t, f"Shop > {y}") for t, y in ROWS
    ]


def test_a_discarded_record_is_left_out(tmp_path):
    rows = [*each(argilla_1), argilla_1(0, "Not to be used", TEAMS[0]) | {"status": "Discarded"}]
    assert pairs(start_records(tmp_path, {"t.jsonl": lines(rows)})) == ROWS


@pytest.mark.parametrize("has_team", [lambda n: n < 12, lambda n: n < 3 or 6 <= n < 12])
def test_rows_that_answer_none_of_several_questions_are_left_out(tmp_path, has_team):
    rows = [
        [text, team * has_team(n), ["low", "high"][n % 2] * (3 <= n < 9)]
        for n, (text, team) in enumerate(ROWS)
    ]
    assert len(start_records(tmp_path, {"t.csv": table([["text", "team", "priority"], *rows])})) == 12
