"""The report in a real browser: a refused version with 77 options, costs, a larger model and a champion."""

import itertools
import random
import re

import pytest
from playwright.sync_api import expect

from aliases import point
from answers import evaluated, save_checkpoint, write_records
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.requests import Noul
from branchwise.contract.trained import TrainedQuestion
from branchwise.formats.manifest import Escalation, Manifest
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from browsing import chromium, find_broken_words, find_cut_off
from toy_task import boxes

pytestmark = pytest.mark.slow

WORDS = ["balance", "not", "updated", "after", "cheque", "verification", "deposit", "recipient"]
NAMES = ["_".join(words) for words in itertools.islice(itertools.permutations(WORDS), 0, None, 500)][:76]
NAMES.append("w" * 70)
QUESTIONS = {
    "what_the_customer_is_asking_about": {"type": "choice", "criteria": dict.fromkeys(NAMES)},
    "few": {"type": "choice", "criteria": dict.fromkeys(NAMES[-8:])},
    "urgency": {"type": "score", "criteria": ["no hurry", "within days", "immediately"]},
    "wants_a_call_from_a_supervisor": {"type": "noul", "instructions": "is the shape round"},
}


@pytest.fixture(scope="module")
def report(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")

    def register(name, seed, **changes):
        checkpoint = save_checkpoint(tmp_path_factory.mktemp(name), backbone, name, seed)
        manifest = Manifest.read(checkpoint)
        manifest.spec.questions = [TrainedQuestion(id=key, question=each) for key, each in QUESTIONS.items()]
        manifest.model_copy(update=changes).write(checkpoint)
        return import_version(Registry(), checkpoint).uri, manifest

    point(register("laid-out", 0)[0])
    larger, manifest = register("laid-out-larger", 1)
    name, call = list(QUESTIONS.items())[-1]
    uri, _ = register(
        "laid-out",
        2,
        escalation=Escalation(to=larger, created=manifest.created, share=0.25, below=0.9),
        policies=[ActionPolicy(name=name, question=Noul(**call), costs={"error": 10, "review": 1})],
    )
    rng = random.Random(0)
    records = []
    for number, state in enumerate(boxes(80)):
        labels = (NAMES[number % 77], rng.choice(NAMES[-8:]), rng.randrange(3), rng.random() < 0.5)
        pairs = zip(QUESTIONS.items(), labels, strict=True)
        questions = {key: question | {"label": label} for (key, question), label in pairs}
        records.append({"state": f"{state} <b>{'x' * 90}</b>", "questions": questions})
    evaluated(uri, write_records(folder / "records.jsonl", records), folder, letter_questions=8)
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def brightness(colour):
    return sum(map(float, re.findall(r"[\d.]+", colour)[:3])) / 3


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [360, 800, 1280])
def test_no_name_or_figure_is_cut_off(browser, report, width, scheme):
    with browser.new_context(viewport={"width": width, "height": 800}, color_scheme=scheme) as context:
        page = context.new_page()
        page.goto(report.as_uri())
        assert find_cut_off(page) == []
        assert find_broken_words(page.locator("td, th, li, h2, h3")) == []
        assert set(page.locator("td.name").all_inner_texts()) >= set(NAMES)
        body = "getComputedStyle(document.body)"
        paper, ink = map(brightness, page.evaluate(f"[{body}.backgroundColor, {body}.color]"))
        assert (ink - paper if scheme == "dark" else paper - ink) > 150

        # The measure itself can fail.
        page.add_style_tag(content="td { white-space: nowrap } wbr { display: none }")
        assert find_cut_off(page)


def test_it_says_why_it_is_refused_what_escalates_and_which_answer_is_weakest(browser, report):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(report.as_uri())
        expect(page.locator("h1")).to_have_text("laid-out/2 is refused by the gate")
        expect(page.locator("header li").first).to_be_visible()
        expect(page.get_by_text("went to a larger model")).to_contain_text(
            re.compile(r" [1-9]\d*\.\d% of the cases .*laid-out-larger/1")
        )
        for heading in ("Against the champion", "Costs"):
            expect(page.get_by_role("heading", name=heading, exact=True)).to_be_visible()
        urgency = page.locator("section", has=page.get_by_role("heading", name="urgency", exact=True))
        rows = [row.split("\t") for row in urgency.locator("tr:has(.name)").all_inner_texts()]
        recalls = [float(row[3].removesuffix("%")) for row in rows]
        assert len(recalls) == 3 and recalls == sorted(recalls)
        expect(urgency).to_contain_text(f"It most often misses {rows[0][0]},")
        assert page.locator(".state b").count() == 0
