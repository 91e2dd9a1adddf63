"""The report's marked states, and its choice of the weakest answers."""

from answers import predicted
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.lifecycle.report.page import _TEMPLATES
from branchwise.lifecycle.report.passages import Passage, mark_spans
from branchwise.lifecycle.report.questions import QuestionSection
from branchwise.quality import metrics


def span(text, part, effect=0.5, **more):
    start = text.index(part)
    return {"text": part, "start": start, "end": start + len(part), "effect": effect, **more}


def test_spans_are_marked_in_the_order_of_the_text_and_an_overlap_only_once():
    text = "😀 my card was lost today"
    spans = [span(text, "lost", 0.6), span(text, "my card", 0.3), span(text, "card was", 0.1)]
    (passage,) = mark_spans(text, spans)
    assert "".join(part for part, _ in passage.pieces) == text
    assert [piece for piece in passage.pieces if piece[1]] == [("my card", 0.3), (" was", 0.1), ("lost", 0.6)]


def test_a_span_far_into_a_long_state_is_shown_with_only_its_surroundings():
    text = f"{'a' * 5000} needle {'z' * 5000}"
    (passage,) = mark_spans(text, [span(text, "needle")])
    assert passage.pieces == [(f" … {'a' * 199} ", None), ("needle", 0.5), (f" {'z' * 199} … ", None)]


def test_a_json_states_spans_are_shown_under_their_paths():
    state = {"age": 7, "notes": ["fine", "very ill"]}
    spans = [{"path": ["age"], "text": "7", "effect": 0.4}, span("very ill", "ill", path=["notes", 1])]
    assert mark_spans(state, spans) == [
        Passage("", [('{"age": 7, "notes": ["fine", "very ill"]}', None)]),
        Passage("age", [("", None), ("7", 0.4), ("", None)]),
        Passage("notes.1", [("very ", None), ("ill", 0.5), ("", None)]),
    ]


def test_a_marked_state_stays_text():
    state = {"<i>": "<b>one</b> <script>two"}
    spans = [span(state["<i>"], "<script>", 0.25, path=["<i>"])]
    html = _TEMPLATES.get_template("figures.html").module.marked_state(state, spans)
    assert '25.0 points.">&lt;script&gt;</mark>two' in html
    assert not any(markup in html for markup in ("<script", "<i>", "<b>one"))


def test_the_weakest_answers_are_found_among_few_options():
    cases = [(0, 0), (0, 0), (1, 1), (2, 0), (2, 2)]
    predictions = [
        predicted("choice", [float(index == answer) for index in range(4)], label) for label, answer in cases
    ]
    section = QuestionSection.build(predictions, metrics.tabulate(predictions, UNCALIBRATED))
    assert [option.name[-1] for option in section.weakest_first] == ["2", "0", "1", "3"]
    assert section.least_precise.name == "option 0"
