"""The console in a real browser, against an endpoint that the command started."""

import json
import os
import re
import ssl
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args

import pytest
import trustme
from playwright.sync_api import expect

from aliases import point
from answers import save_checkpoint
from branchwise import Decider
from branchwise.contract.answers import EscalationReason
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.trained import TrainedQuestion
from branchwise.formats.manifest import Escalation, Manifest
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise_serve.ingress.status import EndpointStatus
from browsing import OTHER_HOST, chromium, find_broken_words, find_cut_off
from calling import KEY, a_replica, call, endpoint, sdk_traffic, status
from toy_task import QUESTIONS

pytestmark = pytest.mark.slow

STATE = "the box large blue round"
NO_FIGURE = "\N{EN DASH}"
HOSTILE = """<img src=x onerror="document.title='run'"></script>'$(touch run)' \\ {{7*7}}"""
ODD = {
    HOSTILE: {
        "type": "choice",
        "instructions": HOSTILE,
        "criteria": {HOSTILE: None, "__proto__": {"a": True}},
    },
    "long": {"type": "choice", "criteria": dict.fromkeys(f"{'w' * 60}{number}" for number in range(9))},
    "names": {"type": "choice", "criteria": dict.fromkeys(["transfer_not_received_by_recipient", "20", "3"])},
    "7": {"type": "score", "criteria": ["no hurry", "immediately"]},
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
def served(register, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    (folder / "keys").write_text(f"{KEY}\n")
    point(register("shown", 0))
    models = ["models:/shown@champion", register("rival", 1), register("odd", 2, ODD), "models:/shown/1"]
    with endpoint(folder, *models, "--keys", folder / "keys", "--min-ingresses", 2) as served:
        yield served


@pytest.fixture(scope="module")
def url(served):
    return served[0]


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


def run_copied(page, language, program, folder):
    page.get_by_role("button", name=f"Copy as {language}").click()
    expect(page.get_by_role("status")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code and "x-branchwise-log" not in code
    environment = os.environ | {"BRANCHWISE_API_KEY": KEY}
    return subprocess.check_output([program], input=code, env=environment, cwd=folder, text=True)


def add_to_answers(page, fields):
    """Adds fields, by question, to the endpoint's own answers."""

    def add(route):
        response = route.fetch().json()
        for name, more in fields.items():
            response["answers"][name] |= more
        route.fulfill(json=response)

    page.route("**/v1/systemone", add)


@contextmanager
def tls_proxy(url, prefix):
    """Yields the address of a proxy that serves the endpoint under a prefix, and a switch to break it."""
    is_broken = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if is_broken.is_set() or not self.path.startswith(prefix):
                self.send_error(502)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            upstream = HTTPConnection(url.removeprefix("http://"))
            upstream.request(self.command, self.path.removeprefix(prefix) or "/", body, dict(self.headers))
            with upstream.getresponse() as reply:
                self.send_response(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.read())
            upstream.close()

        do_POST = do_GET

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}{prefix}", is_broken
        finally:
            server.shutdown()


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
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"^[A-Z][^_]*tokens"))
    ask(page, " \n ")
    expect(page.get_by_role("alert")).to_contain_text("The state is blank.")
    size = page.locator(".question").nth(1)
    size.locator("summary").click()
    size.get_by_label("Levels").fill("\n".join("abcdefghijk"))
    ask(page)
    expect(page.get_by_role("alert")).to_have_text(
        re.compile(r'^The question "size", criteria: .*10.*not 11$')
    )
    size.get_by_label("Id").fill("")
    ask(page)
    expect(page.get_by_role("alert")).to_have_text("A question has no id. Give it one.")
    page.get_by_role("button", name="Use the model's own").click()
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

    _, expected, _ = call(url, {"model": "odd", "state": HOSTILE, "questions": ODD})
    chance = expected["answers"][HOSTILE]["probabilities"][HOSTILE]
    by_curl = json.loads(run_copied(page, "curl", "bash", tmp_path))
    assert by_curl["answers"][HOSTILE]["probabilities"][HOSTILE] == pytest.approx(chance, abs=1e-5)
    printed = re.findall(r"\d\.\d+(?:e-\d+)?", run_copied(page, "Python", sys.executable, tmp_path))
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
    assert find_broken_words(page.locator(".answer:nth-last-child(-n + 2) .bar")) == []
    page.get_by_role("button", name="Copy as Python").click()
    assert find_cut_off(page) == []
    page.get_by_role("link", name="Watch").click()
    expect(page.locator("#charts figure")).to_have_count(3)
    assert find_cut_off(page) == []
    page.goto(f"{url}/docs")
    expect(page.get_by_role("heading", name="POST /v1/decisions")).to_be_visible()
    expect(page.locator(".route").first).to_contain_text("x_ask")
    assert find_cut_off(page) == []


def test_the_api_page_explains_each_added_field_and_the_status(page, url):
    page.goto(f"{url}/docs")
    expect(page.locator(".route", has_text="GET /status")).to_contain_text("lost_processes")
    added = page.locator(".fields li:has(> code:text-matches('^x_'))")
    pairs = added.evaluate_all(
        "items => items.map(item => [item.firstChild.textContent, !!item.querySelector(':scope > p')])"
    )
    assert {"x_ask", "x_explain", "x_explanation"} <= {name for name, _ in pairs}
    assert {name for name, is_explained in pairs if not is_explained} == set()


def test_json_is_sent_and_copied_as_it_was_written(page):
    typed = (
        '{"order_id": 12345678901234567891, "amount": 10.50, "2": "b", "1": ["a\\"", null, true, -1e3, {}]}'
    )
    sign_in(page)
    page.get_by_label("Model").select_option("odd/1")
    page.get_by_label("The state is JSON").check()
    with page.expect_request("**/v1/systemone") as sent:
        ask(page, typed)
    assert typed in sent.value.post_data
    assert json.dumps(sent.value.post_data_json["questions"]["names"]) == json.dumps(ODD["names"])
    expect(page.locator(".answer h3")).to_have_text(list(ODD))
    for language, code in (("curl", typed), ("Python", typed.replace("null, true", "None, True"))):
        page.get_by_role("button", name=f"Copy as {language}").click()
        expect(page.locator("#code")).to_contain_text(code)
    ask(page, '{"a": 1, "a": 2}')
    expect(page.get_by_role("alert")).to_contain_text('The key "a" appears twice')


def test_the_copied_curl_takes_a_state_that_no_argument_could_hold(page, tmp_path):
    sign_in(page)
    page.get_by_label("The state is JSON").check()
    ask(page, f"[1.{'0' * 140_000}]")  # many bytes, in few enough tokens for a tiny model
    assert json.loads(run_copied(page, "curl", "bash", tmp_path))["answers"].keys() == QUESTIONS.keys()


def test_a_reload_keeps_the_state_and_forgets_the_key(page):
    sign_in(page)
    page.get_by_label("State", exact=True).fill('["red"]')
    page.get_by_label("The state is JSON").check()
    page.reload()
    sign_in(page)
    expect(page.get_by_label("State", exact=True)).to_have_value('["red"]')
    expect(page.get_by_label("The state is JSON")).to_be_checked()


def test_a_request_that_hangs_can_be_cancelled_and_has_a_time_limit(page):
    page.clock.install()
    sign_in(page)
    held = []
    page.route("**/v1/systemone", lambda route: held.append(route))
    page.get_by_label("State", exact=True).fill(STATE)
    for end, message in (
        (page.get_by_role("button", name="Cancel").click, "You cancelled the request."),
        (lambda: page.clock.fast_forward(121_000), "The endpoint did not answer in 120 seconds."),
    ):
        with page.expect_request("**/v1/systemone"):
            page.get_by_role("button", name="Ask").click()
        end()
        expect(page.locator("#answers .notice")).to_have_text(message)
        expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
    for route in held:
        route.abort()


def test_a_texts_spans_are_marked_by_code_point_and_stay_text(page):
    state = f"😀😀 {HOSTILE} red {'the ' * 100}large"
    spans = [
        {"text": text, "start": state.index(text), "end": state.index(text) + len(text), "effect": effect}
        for text, effect in (("large", 0.42), (HOSTILE, 0.1))
    ]
    add_to_answers(page, {"colour": {"x_explanation": spans}, "size": {"x_explanation": []}})
    sign_in(page)
    ask(page, state)
    expect(page.locator(".why")).to_have_count(0)
    page.get_by_label("Explain why").check()
    with page.expect_request("**/v1/systemone") as sent:
        ask(page, state)
    assert sent.value.post_data_json["x_explain"] is True
    colour, size, _ = page.locator(".why").all()
    assert colour.locator("mark").all_text_contents() == [HOSTILE, "large"]
    expect(colour.locator(".passage")).to_have_text(re.compile("^😀😀 <img.* … .*large$"))
    expect(colour.locator("li").first).to_have_text("large42.0 points")
    expect(size).to_have_text("No small part of the state decided this.")
    assert page.locator("main img").count() == 0


def test_spans_that_were_left_out_together_show_one_figure(page):
    spans = [{"text": "red", "start": at, "end": at + 3, "effect": 0.9, "together": True} for at in (0, 8)]
    add_to_answers(page, {"colour": {"x_explanation": spans}})
    sign_in(page)
    page.get_by_label("Explain why").check()
    ask(page, "red and red")
    why = page.locator(".why").first
    expect(why).to_contain_text(
        "Without all the marked parts at once, the answer's probability falls by 90.0"
    )
    assert (why.locator("mark").count(), why.locator("li").count()) == (2, 0)


def test_a_json_states_spans_are_marked_under_their_paths(page):
    spans = [
        {"path": ["price"], "text": "10.5", "effect": 0.3},
        {"path": ["notes", 1], "text": "red", "start": 2, "end": 5, "effect": 0.2},
    ]
    add_to_answers(page, {"colour": {"x_explanation": spans}})
    sign_in(page)
    page.get_by_label("Explain why").check()
    page.get_by_label("The state is JSON").check()
    ask(page, '{"price": 10.50, "notes": ["box", "😀 red box"]}')
    colour = page.locator(".why").first
    expect(colour.locator(".passage")).to_have_text(["price: 10.50", "notes.1: 😀 red box"])
    assert colour.locator("mark").all_text_contents() == ["10.50", "red"]


def test_the_endpoints_own_explanations_are_shown_and_the_copied_calls_ask_for_them(page, tmp_path):
    sign_in(page)
    page.get_by_label("Explain why").check()
    with page.expect_response("**/v1/systemone") as reply:
        ask(page)
    named = [
        {span["text"] for span in answer["x_explanation"]}
        for answer in reply.value.json()["answers"].values()
    ]
    assert any(named)
    assert [
        set(block.locator("mark").all_text_contents()) for block in page.locator(".answer").all()
    ] == named
    for language, program in (("curl", "bash"), ("Python", sys.executable)):
        assert "x_explanation" in run_copied(page, language, program, tmp_path)


def test_every_reason_for_escalating_is_put_in_words(page):
    sign_in(page)
    for reason in get_args(EscalationReason):
        add_to_answers(page, {"colour": {"x_model": "larger", "x_escalated": reason}})
        ask(page)
        expect(page.locator(".answer p").first).to_have_text(re.compile(r"by larger, since \w+( \S+){2,}\.$"))


def test_an_outage_is_seen_anywhere_on_watch_and_leaves_no_old_figure(page):
    page.set_viewport_size({"width": 360, "height": 500})
    sign_in(page)
    ask(page)
    expect(page.locator("#charts .latest").nth(1)).to_contain_text(re.compile(r"\d ms median"))  # read on Try
    page.get_by_role("link", name="Watch").click()
    for series in ("first", "second"):
        expect(page.locator("#charts figure").nth(1).locator(f"circle.{series}").first).to_be_visible()

    page.context.set_offline(True)
    expect(page.locator("#charts .outage").first).to_be_attached()
    page.locator("#charts figure").last.scroll_into_view_if_needed()
    expect(page.get_by_text("The endpoint cannot be reached.")).to_be_in_viewport()
    expect(page.locator("#alerts")).to_contain_text("are unknown")
    expect(page.locator("#serving")).to_be_empty()
    expect(page.locator(".latest b")).to_have_text([NO_FIGURE] * 5)

    page.get_by_role("link", name="Try").click()
    page.context.set_offline(False)
    expect(page.locator("#fault")).to_be_hidden()
    page.get_by_role("link", name="Watch").click()
    expect(page.locator(".latest b")).to_have_text(["0.0", "0.0", NO_FIGURE, NO_FIGURE, NO_FIGURE])
    assert page.locator("#charts .series").first.get_attribute("d").count("M") >= 2


def test_a_restart_between_two_readings_breaks_the_charts(page):
    sign_in(page)
    ask(page)
    expect(page.locator(".latest").nth(1)).to_contain_text(re.compile(r"\d ms median"))
    page.route("**/metrics", lambda route: route.fulfill(content_type="text/plain", body=""))
    expect(page.locator(".latest b")).to_have_text(["0.0", "0.0", NO_FIGURE, NO_FIGURE, NO_FIGURE])


def test_a_first_call_that_fails_is_tried_again(page):
    page.route("**/v1/models", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("alert")).to_have_text("The endpoint cannot be reached.")
    page.unroute("**/v1/models")
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator("#fault")).to_be_hidden()


def test_it_works_behind_a_tls_proxy_under_a_prefix(browser, url):
    with (
        tls_proxy(url, "/ml/tickets") as (address, is_broken),
        browser.new_context(ignore_https_errors=True) as context,
    ):
        page = context.new_page()
        page.goto(address)
        expect(page.get_by_text("must end with a slash")).to_be_visible()
        page.goto(f"{address}/docs")
        expect(page.get_by_role("heading", name="GET /status")).to_be_visible()
        page.get_by_role("link", name="Try").first.click()
        sign_in(page)
        ask(page)
        expect(page.locator(".answer")).to_have_count(3)
        expect(page.get_by_text("must end with a slash")).to_be_hidden()
        page.get_by_role("button", name="Copy as curl").click()
        expect(page.locator("#code")).to_contain_text(f"'{address}/v1/systemone'")
        is_broken.set()
        expect(page.locator("#fault")).to_contain_text("A proxy answered with status 502.")


def test_a_call_is_copied_over_plain_http_from_another_machine(page, url):
    remote = page.context.new_page()
    remote.goto(url.replace("127.0.0.1", OTHER_HOST))
    assert remote.evaluate("navigator.clipboard") is None
    sign_in(remote)
    ask(remote)
    remote.get_by_role("button", name="Copy as curl").click()
    expect(remote.get_by_role("status")).to_have_text("Copied.")
    page.bring_to_front()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == remote.locator("#code").text_content().strip()


def test_a_pinned_version_is_offered_beside_the_alias_that_holds_it(page):
    sign_in(page)
    expect(page.locator("#model option")).to_have_text(["shown@champion", "rival/1", "odd/1", "shown/1"])


def test_traffic_a_canary_a_promotion_and_an_alert_are_seen_live(page, url, register):
    sign_in(page)
    page.get_by_role("link", name="Watch").click()
    card = page.locator("#serving .card").first
    expect(card).to_contain_text(re.compile(r"Serving\s*shown/1\s*Replicas\s*1"))
    expect(page.locator("#alerts")).to_have_text("No alerts.")
    larger = Manifest.read(Registry().fetch(Registry().resolve("models:/rival/1")))
    escalation = Escalation(to="models:/rival/1", created=larger.created, share=1, below=2)
    reworded = QUESTIONS | {"colour": QUESTIONS["colour"] | {"instructions": "what colour is the box"}}
    second = register("shown", 3, reworded, escalation=escalation)
    with sdk_traffic(url, "shown", retries=False):
        traffic, latency, confidence = (page.locator(".latest").nth(place) for place in range(3))
        expect(traffic).to_have_text(re.compile(r"[1-9]\d*\.\d requests a second0\.0 failed"))
        expect(latency).to_contain_text(re.compile(r"\d ms median"))
        expect(confidence).to_contain_text(re.compile(r"\d\d\.\d% mean"))
        Gate(load_policy(), force=True, reason="a test").start_canary(second, 0.5, is_shadow=False)
        expect(card).to_contain_text("shown/2 answers 50.0% of requests")
        EndpointStatus.model_validate(status(url), extra="forbid")
        point(second)
        expect(card).to_contain_text(re.compile(r"Serving\s*shown/2.*Escalates to\s*rival/1"))
        expect(page.locator("#alerts")).to_contain_text("shared_replicas")
        expect(page.locator(".question summary").first).to_contain_text("what colour is the box")
    page.get_by_role("link", name="Try").click()
    with page.expect_request("**/v1/systemone") as sent:
        ask(page)
    assert sent.value.post_data_json["questions"] == reworded
    expect(page.locator(".answer").first).to_contain_text("by rival/1, since the small model was unsure")


def test_a_lost_process_and_both_ingresses_are_seen(page, served):
    url, command = served
    sign_in(page)
    page.get_by_role("link", name="Watch").click()
    expect(page.locator("#footnote")).to_contain_text("2 ingresses")
    a_replica(command, "model-0").kill()
    expect(page.locator("#alerts")).to_contain_text(
        "The endpoint lost one replica process, on 127.0.0.1, at "
    )
    EndpointStatus.model_validate(status(url), extra="forbid")


def test_the_page_forbids_all_that_it_does_not_need(url):
    with urllib.request.urlopen(url) as response:
        policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "frame-ancestors 'none'" in policy
