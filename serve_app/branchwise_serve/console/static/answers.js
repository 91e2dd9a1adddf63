// Showing one model's response.

import { element, hint, milliseconds, notice, percent, quoted } from "./dom.js";
import { explanation } from "./explanation.js";

const BARS_SHOWN = 5;
const ESCALATED = {
  unsure: "the small model was unsure",
  off_topic: "the state is off-topic",
  unfamiliar: "the state is unfamiliar",
  untrained: "the small model never trained on it",
  audit: "it was picked for an audit of the small model",
  withdrawn: "an audit took this question back from the small model",
  unavailable: "the small model could not answer",
};

function outcomesOf(answer) {
  if (answer.type === "noul") return [["yes", answer.noul], ["no", 1 - answer.noul]];
  const outcomes = Object.entries(answer.probabilities);
  if (answer.type === "score") return outcomes.map(([level, probability]) => [answer.legend[level], probability]);
  return outcomes.sort((one, other) => other[1] - one[1]);
}

const topOf = (outcomes) => outcomes.reduce((best, outcome) => (outcome[1] > best[1] ? outcome : best));

function bar([name, probability], isTop) {
  const fill = element("div", { class: "fill" });
  fill.style.width = `${100 * probability}%`;
  const track = element("div", { class: "track" }, fill);
  return element("div", { class: isTop ? "bar top" : "bar" }, quoted(name), track, element("span", {}, percent(probability)));
}

function bars(answer) {
  const outcomes = outcomesOf(answer);
  const top = topOf(outcomes);
  const all = outcomes.map((outcome) => bar(outcome, outcome === top));
  if (answer.type !== "choice" || all.length <= BARS_SHOWN + 1) return all;
  const more = element("summary", { class: "hint" }, `${all.length - BARS_SHOWN} more options`);
  return [...all.slice(0, BARS_SHOWN), element("details", {}, more, all.slice(BARS_SHOWN))];
}

const warnings = (owner) => (owner.x_warnings ?? []).map((warning) => notice("warn", warning.message));

function answerBlock(id, answer, otherAnswer, request) {
  const winner = (each) => JSON.stringify(topOf(outcomesOf(each))[0]);
  const differs = otherAnswer && winner(answer) !== winner(otherAnswer);
  const kind = answer.x_action === "review" ? "warn" : "good";
  const why = answer.x_escalated ? `, since ${ESCALATED[answer.x_escalated]}` : "";
  return element(
    "div",
    { class: "answer" },
    element(
      "div",
      { class: "heading" },
      element("h3", {}, quoted(id)),
      differs && element("span", { class: "badge bad" }, "they differ"),
      answer.x_action && element("span", { class: `badge ${kind}` }, "action: ", quoted(answer.x_action)),
    ),
    bars(answer),
    answer.x_model && element("p", { class: "hint" }, `Answered by ${answer.x_model}${why}.`),
    warnings(answer),
    request.x_explain && explanation(request.state, answer.x_explanation),
  );
}

export function responseCard({ request, response, ms }, other) {
  const time = hint(`${milliseconds(ms)}, ${response.usage.input_tokens.toLocaleString("en")} tokens`);
  return element(
    "div",
    { class: "card" },
    element("div", { class: "heading" }, element("h2", {}, `Answered by ${response.model}`), time),
    warnings(response),
    [...request.questions.keys()].map((id) => answerBlock(id, response.answers[id], other?.response.answers[id], request)),
  );
}

export function errorCard(title, message) {
  const problem = element("p", { class: "notice bad", role: "alert" }, message);
  return element("div", { class: "card" }, element("h2", {}, title), problem);
}
