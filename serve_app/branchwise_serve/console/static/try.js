// The Try page: choosing models, asking them, and copying the call.

import { errorCard, responseCard } from "./answers.js";
import { KeyRefused, call, hasKey } from "./api.js";
import { byId } from "./dom.js";
import { parse, stringify } from "./json.js";
import { addQuestion, editedQuestions, hasEdits, showQuestions } from "./questions.js";
import { asCurl, asPython } from "./snippets.js";

const DRAFT = `state at ${location.pathname}`;

let ownQuestions = new Map();
let shownQuestions;
let offered = [];
let lastRequest;
let asking;

function fill(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options);
  if (options.some((option) => option.value === chosen)) select.value = chosen;
}

function showOwnQuestions() {
  const questions = ownQuestions.get(byId("model").value);
  shownQuestions = stringify(questions);
  showQuestions(questions);
}

function followModel() {
  if (!hasEdits() && stringify(ownQuestions.get(byId("model").value)) !== shownQuestions) showOwnQuestions();
}

// A version has several names. `served` has the one that each was served under, if that is known.
export async function loadModels(served = offered, controller) {
  const cards = parse(await call("v1/models", null, controller)).get("models");
  ownQuestions = new Map(cards.map((card) => [card.get("name"), card.get("x_questions")]));
  const known = [...new Set(served)].filter((name) => ownQuestions.has(name));
  const names = known.length ? known : [...ownQuestions.keys()];
  if (stringify(names) !== stringify(offered)) {
    offered = names;
    const options = () => names.map((name) => new Option(name, name));
    fill(byId("model"), options());
    fill(byId("other"), [new Option("No other", ""), ...options()]);
    byId("comparing").hidden = names.length < 2;
  }
  followModel();
}

function readState() {
  const text = byId("state").value;
  if (!text.trim()) throw new Error("The state is blank. Type the text to decide about.");
  try {
    return byId("is-json").checked ? parse(text) : text;
  } catch (error) {
    throw new Error(`The state is not valid JSON. ${error.message}`);
  }
}

async function askOne(request, controller) {
  const started = performance.now();
  try {
    return { request, response: JSON.parse(await call("v1/systemone", request, controller)), ms: performance.now() - started };
  } catch (error) {
    if (error instanceof KeyRefused) throw error;
    return { request, error };
  }
}

function cardsOf(results) {
  return results.map((result) => {
    const other = results.find((each) => each !== result && each.response);
    return result.error ? errorCard(`No answer from ${result.request.model}`, result.error.message) : responseCard(result, other);
  });
}

function showWaiting(isWaiting) {
  byId("answers").ariaBusy = String(isWaiting);
  byId("cancel").hidden = !isWaiting;
}

const cancel = () => asking?.abort(new Error("You cancelled the request."));

async function ask() {
  const answers = byId("answers");
  cancel();
  const controller = (asking = new AbortController());
  byId("call").hidden = true;
  showWaiting(true);
  try {
    const state = readState();
    await loadModels(offered, controller); // a promotion may have just changed the questions
    const request = { model: byId("model").value, state, questions: editedQuestions() };
    if (byId("explain").checked) request.x_explain = true;
    const results = [];
    // In turn, so that neither's time includes the other's.
    for (const model of [request.model, byId("other").value].filter(Boolean)) {
      results.push(await askOne({ ...request, model }, controller));
    }
    if (controller !== asking) return;
    answers.replaceChildren(...cardsOf(results));
    lastRequest = request;
    byId("call").hidden = false;
    byId("code").hidden = true;
    byId("copied").textContent = "";
  } catch (error) {
    if (error instanceof KeyRefused) throw error;
    if (controller !== asking) return;
    answers.replaceChildren(errorCard("Not sent", error.message));
  } finally {
    if (controller === asking) showWaiting(false);
  }
  const isBelowTheForm = answers.offsetLeft <= byId("request").offsetLeft;
  if (isBelowTheForm) answers.scrollIntoView();
}

async function copy(write) {
  const code = byId("code");
  code.textContent = write(lastRequest, hasKey());
  code.hidden = false;
  try {
    await navigator.clipboard.writeText(code.textContent);
    byId("copied").textContent = "Copied.";
  } catch {
    // Over plain HTTP from another machine, a page may only copy what is selected.
    getSelection().selectAllChildren(code);
    byId("copied").textContent = document.execCommand("copy") ? "Copied." : "Selected. Press Ctrl+C to copy.";
  }
}

// The tab keeps the typed state through a reload, and forgets it when it is closed.
function keepDraft() {
  try {
    sessionStorage.removeItem(DRAFT);
    sessionStorage.setItem(DRAFT, JSON.stringify([byId("state").value, byId("is-json").checked]));
  } catch {
    // Storage is turned off, or too small for the state.
  }
}

function restoreDraft() {
  try {
    [byId("state").value, byId("is-json").checked] = JSON.parse(sessionStorage.getItem(DRAFT)) ?? ["", false];
  } catch {
    // Storage is turned off.
  }
}

byId("request").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
byId("request").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    byId("request").requestSubmit();
  }
});
byId("cancel").addEventListener("click", cancel);
byId("model").addEventListener("change", followModel);
byId("reset").addEventListener("click", showOwnQuestions);
byId("add").addEventListener("click", () => addQuestion().instructions.focus());
byId("copy-curl").addEventListener("click", () => copy(asCurl));
byId("copy-python").addEventListener("click", () => copy(asPython));
addEventListener("pagehide", keepDraft);
restoreDraft();
