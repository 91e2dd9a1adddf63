"""The console in a real browser, against an endpoint that the command started."""

import json
import os
import re
import subprocess
import sys
import urllib.request

import pytest
from playwright.sync_api import expect

from aliases import point
from answers import save_checkpoint
from branchwise import Decider
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.trained import TrainedQuestion
from branchwise.formats.manifest import Escalation, Manifest
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from browsing import chromium
from calling import KEY, call, endpoint, sdk_traffic
from toy_task import QUESTIONS

pytestmark = pytest.mark.slow

STATE = "the box large blue round"
HOSTILE = """<img src=x onerror="document.title='run'"></script>'$(touch run)' \\ {{7*7}}"""
ODD = {
    HOSTILE: {
        "type": "choice",
        "instructions": HOSTILE,
        "criteria": {HOSTILE: None, "__proto__": {"a": True}},
    },
    "long": {"type": "choice", "criteria": dict.fromkeys(f"{'w' * 60}{number}" for number in range(9))},
}


@pytest.fixture(scope="module")
def register(backbone, tmp_path_factory):
    def register(name, seed, questions=QUESTIONS, **changes):
        folder = save_checkpoint(tmp_path_factory.mktemp(name), backbone, name, seed)
        manifest = Manifest.read(folder)
        manifest.spec.questions = [TrainedQuestion(id=key, question=each) for key, each in questions.items()]
        if "round" in questions:
            costs = {"error": 100, "review": 0.001}
            manifest.policies = [ActionPolicy(name="round", question=questions["round"], costs=costs)]
        manifest.model_copy(update=changes).write(folder)
        return import_version(Registry(), folder).uri

    return register


@pytest.fixture(scope="module")
def url(register, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    (folder / "keys").write_text(f"{KEY}\n")
    point(register("shown", 0))
    models = ["models:/shown@champion", register("rival", 1), register("odd", 2, ODD)]
    with endpoint(folder, *models, "--keys", folder / "keys") as (url, _):
        yield url


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    """No test may cause a script error, a breach of the policy, or a request to anywhere else."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        yield page
    assert not faults


def sign_in(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def ask(page, state=STATE):
    page.get_by_label("State", exact=True).fill(state)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")


def bars(block):
    rows = (bar.inner_text().rsplit("\n", 1) for bar in block.locator(".bar").all())
    return {name.strip(): float(share.removesuffix("%")) / 100 for name, share in rows}


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_keyboard_alone_gets_the_models_own_questions_answered(page):
    sign_in(page)
    expect(page.get_by_label("State", exact=True)).to_be_focused()
    page.keyboard.type(STATE)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#answers .heading").first).to_contain_text(re.compile(r"Answered by shown/1.*\d ms"))
    expected = Decider.load("models:/shown/1").decide(STATE)["answers"]
    colour, size, is_round = page.locator(".answer").all()
    assert bars(colour) == pytest.approx(expected["colour"]["probabilities"], abs=1e-3)
    assert list(bars(size)) == QUESTIONS["size"]["criteria"]
    assert bars(is_round)["yes"] == pytest.approx(expected["round"]["noul"], abs=1e-3)
    expect(is_round).to_contain_text(f"action: {expected['round']['x_action']}")
    expect(page.locator("#answers .notice")).to_have_count(0)


def test_questions_are_edited_added_and_removed(page):
    sign_in(page)
    colour, size = page.locator(".question").nth(0), page.locator(".question").nth(1)
    colour.locator("summary").click()
    colour.get_by_label("Options").fill("red\n\n purple: between red and blue ")
    size.locator("summary").click()
    size.get_by_role("button", name="Remove").click()
    page.get_by_role("button", name="Add a question").click()
    page.keyboard.type("is the box empty")
    page.get_by_label("Model").select_option("rival/1")
    with page.expect_request("**/v1/systemone") as sent:
        ask(page)
    assert sent.value.post_data_json["questions"] == {
        "colour": QUESTIONS["colour"] | {"criteria": {"red": None, "purple": "between red and blue"}},
        "round": QUESTIONS["round"],
        "question_3": {"type": "noul", "instructions": "is the box empty"},
    }
    expect(page.locator(".answer").first).to_contain_text("never trained on 'purple'")

    colour.get_by_label("Options").fill("red\nred")
    ask(page)
    expect(page.get_by_role("alert")).to_have_text('Two options are called "red". Rename one.')


def test_two_models_are_compared(page):
    sign_in(page)
    page.get_by_label("Compare with").select_option("rival/1")
    ask(page)
    expect(page.locator("#answers h2")).to_have_text(["Answered by shown/1", "Answered by rival/1"])
    tops = [
        [bar.locator("bdi").inner_text() for bar in card.locator(".top").all()]
        for card in page.locator("#answers .card").all()
    ]
    differing = sum(one != other for one, other in zip(*tops, strict=True))
    assert page.get_by_text("they differ").count() == 2 * differing > 0


@pytest.mark.parametrize("key", ["wrong", "ключ"])
def test_a_wrong_key_is_refused_and_shows_nothing(page, key):
    sign_in(page, key)
    expect(page.get_by_role("alert")).to_have_text("The endpoint does not accept that key.")
    assert "shown" not in page.content()
    sign_in(page)
    expect(page.get_by_label("Model")).to_have_value("shown@champion")


def test_the_apis_errors_are_shown_in_its_own_words(page):
    sign_in(page)
    ask(page, "red " * 40_000)
    expect(page.get_by_role("alert")).to_contain_text("max_tokens_exceeded")
    page.get_by_label("The state is JSON").check()
    ask(page, "12")
    expect(page.get_by_role("alert")).to_have_text("state: must be a string, an object or an array")


def test_hostile_text_stays_text_on_the_page_and_in_the_copied_calls(page, url, tmp_path):
    sign_in(page)
    page.get_by_label("Model").select_option("odd/1")
    with page.expect_request("**/v1/systemone") as trial:
        ask(page, HOSTILE)
    assert trial.value.headers["x-branchwise-log"] == "false"
    assert set(bars(page.locator(".answer").first)) == {HOSTILE, "__proto__"}
    assert (page.title(), page.locator("main img").count()) == ("Branchwise", 0)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = 'markup'")

    def read_output(language, *command):
        page.get_by_role("button", name=f"Copy as {language}").click()
        expect(page.get_by_role("status")).to_have_text("Copied.")
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in code and "x-branchwise-log" not in code
        environment = os.environ | {"BRANCHWISE_API_KEY": KEY}
        return subprocess.check_output([*command, code], env=environment, cwd=tmp_path, text=True)

    _, expected, _ = call(url, {"model": "odd", "state": HOSTILE, "questions": ODD})
    chance = expected["answers"][HOSTILE]["probabilities"][HOSTILE]
    by_curl = json.loads(read_output("curl", "bash", "-c"))
    assert by_curl["answers"][HOSTILE]["probabilities"][HOSTILE] == pytest.approx(chance, abs=1e-5)
    printed = re.findall(r"\d\.\d+(?:e-\d+)?", read_output("Python", sys.executable, "-c"))
    assert any(float(number) == pytest.approx(chance, abs=1e-5) for number in printed)
    assert not list(tmp_path.iterdir())


def test_nothing_overflows_a_narrow_screen(page, url):
    page.set_viewport_size({"width": 320, "height": 640})
    sign_in(page)
    page.get_by_label("Model").select_option("odd/1")
    page.get_by_label("Compare with").select_option("rival/1")
    page.locator(".question summary").first.click()
    ask(page)
    expect(page.locator("#answers h2").first).to_be_in_viewport()
    page.get_by_role("button", name="Copy as Python").click()
    assert not overflows(page)
    page.get_by_role("link", name="Watch").click()
    expect(page.locator("#charts figure")).to_have_count(3)
    assert not overflows(page)
    page.goto(f"{url}/docs")
    expect(page.get_by_role("heading", name="POST /v1/decisions")).to_be_visible()
    expect(page.locator(".route").first).to_contain_text("x_ask")
    assert not overflows(page)


def test_traffic_a_canary_a_promotion_and_an_alert_are_seen_live(page, url, register):
    sign_in(page)
    page.get_by_role("link", name="Watch").click()
    card = page.locator("#serving .card").first
    expect(card).to_contain_text(re.compile(r"Serving\s*shown/1\s*Replicas\s*1"))
    expect(page.locator("#alerts")).to_have_text("No alerts.")
    larger = Manifest.read(Registry().fetch(Registry().resolve("models:/rival/1")))
    escalation = Escalation(to="models:/rival/1", created=larger.created, share=1, below=2)
    second = register("shown", 3, escalation=escalation)
    with sdk_traffic(url, "shown", retries=False):
        traffic, latency, confidence = (page.locator(".latest").nth(place) for place in range(3))
        expect(traffic).to_have_text(re.compile(r"[1-9]\d*\.\d requests a second0\.0 failed"))
        expect(latency).to_contain_text(re.compile(r"\d ms median"))
        expect(confidence).to_contain_text(re.compile(r"\d\d\.\d% mean"))
        Gate(load_policy(), force=True, reason="a test").start_canary(second, 0.5, is_shadow=False)
        expect(card).to_contain_text("shown/2 answers 50.0% of requests")
        point(second)
        expect(card).to_contain_text(re.compile(r"Serving\s*shown/2.*Escalates to\s*rival/1"))
        expect(page.locator("#alerts")).to_contain_text("shared_replicas")
    page.get_by_role("link", name="Try").click()
    ask(page)
    expect(page.locator(".answer").first).to_contain_text("by rival/1, since the small model was unsure")


def test_the_page_forbids_all_that_it_does_not_need(url):
    with urllib.request.urlopen(url) as response:
        policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "frame-ancestors 'none'" in policy
