// The Try page: choosing models, asking them, and copying the call.

import { errorCard, responseCard } from "./answers.js";
import { KeyRefused, call, hasKey } from "./api.js";
import { byId } from "./dom.js";
import { addQuestion, editedQuestions, hasEdits, showQuestions } from "./questions.js";
import { asCurl, asPython } from "./snippets.js";

let cards = new Map();
let lastRequest;
let askings = 0;

function fill(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options);
  if (options.some((option) => option.value === chosen)) select.value = chosen;
}

const showOwnQuestions = () => showQuestions(cards.get(byId("model").value).x_questions);

export async function loadModels() {
  const { models } = await call("v1/models");
  const isFirstTime = !cards.size;
  // A version has several names. The one with an alias follows promotions.
  const chosen = [...Map.groupBy(models, (card) => card.description).values()].flatMap((same) => {
    const aliased = same.filter((card) => card.name.includes("@"));
    return aliased.length ? aliased : same.slice(0, 1);
  });
  cards = new Map(chosen.map((card) => [card.name, card]));
  const options = () => chosen.map((card) => new Option(card.name, card.name));
  fill(byId("model"), options());
  fill(byId("other"), [new Option("No other", ""), ...options()]);
  byId("comparing").hidden = cards.size < 2;
  if (isFirstTime) showOwnQuestions();
}

function state() {
  const text = byId("state").value;
  try {
    return byId("is-json").checked ? JSON.parse(text) : text;
  } catch (error) {
    throw new Error(`The state is not valid JSON. ${error.message}`);
  }
}

async function askOne(request) {
  const started = performance.now();
  try {
    return { response: await call("v1/systemone", request), ms: performance.now() - started };
  } catch (error) {
    if (error instanceof KeyRefused) throw error;
    return { model: request.model, error };
  }
}

function cardsOf(results) {
  return results.map((result) => {
    const other = results.find((each) => each !== result && each.response);
    return result.error ? errorCard(`No answer from ${result.model}`, result.error.message) : responseCard(result, other);
  });
}

async function ask() {
  const answers = byId("answers");
  const asking = ++askings;
  byId("call").hidden = true;
  answers.ariaBusy = "true";
  try {
    const request = { model: byId("model").value, state: state(), questions: editedQuestions() };
    const results = [];
    // In turn, so that neither's time includes the other's.
    for (const model of [request.model, byId("other").value].filter(Boolean)) {
      results.push(await askOne({ ...request, model }));
    }
    if (asking !== askings) return;
    answers.replaceChildren(...cardsOf(results));
    lastRequest = request;
    byId("call").hidden = false;
    byId("code").hidden = true;
    byId("copied").textContent = "";
  } catch (error) {
    if (error instanceof KeyRefused) throw error;
    answers.replaceChildren(errorCard("Not sent", error.message));
  } finally {
    if (asking === askings) answers.ariaBusy = "false";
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
    // Browsers keep the clipboard from a page that came over plain HTTP from another machine.
    getSelection().selectAllChildren(code);
    byId("copied").textContent = "Selected. Press Ctrl+C to copy.";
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
byId("model").addEventListener("change", () => hasEdits() || showOwnQuestions());
byId("reset").addEventListener("click", () => loadModels().then(showOwnQuestions));
byId("add").addEventListener("click", () => addQuestion().instructions.focus());
byId("copy-curl").addEventListener("click", () => copy(asCurl));
byId("copy-python").addEventListener("click", () => copy(asPython));
