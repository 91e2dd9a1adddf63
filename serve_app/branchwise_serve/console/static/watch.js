// The Watch page: what serves, alerts, and live charts.

import { call } from "./api.js";
import { SHOWN_MS, chart } from "./chart.js";
import { byId, element, milliseconds, notice, percent } from "./dom.js";
import { between, reading } from "./metrics.js";

// Ingresses post their counts each second, so readings closer than that would show noise.
const MIN_GAP_MS = 1000;
// A hidden tab takes no readings, and one average for all that time would mislead.
const MAX_GAP_MS = 15_000;
const CHARTS = [
  { title: "Traffic", series: { requests: "requests a second", failed: "failed" }, format: (rate) => rate.toFixed(1) },
  { title: "Latency", series: { median: "median", slowest: "95th percentile" }, format: milliseconds },
  { title: "Confidence", series: { confidence: "mean top probability" }, format: percent, top: 1 },
];

let lastReading;
let points = [];

function canaryFacts(canary) {
  if (!canary) return [["Canary", "None"]];
  const role = canary.is_shadow ? "sees" : "answers";
  const differing = canary.questions ? `${percent(canary.disagreement)} of ${canary.questions} questions` : "Not yet known";
  return [
    [canary.is_shadow ? "Shadow" : "Canary", `${canary.model} ${role} ${percent(canary.share)} of requests`],
    ["Disagrees on", differing],
    ["Its errors", String(canary.candidate.errors)],
  ];
}

const STATES = {
  watching: "Collecting answers",
  training: "Training a student",
  switching: "Loading the new version",
  waiting: "Waiting to try again",
  paused: "Paused by a rollback",
};
const STAGES = { collecting: "The teacher", student: "The student, where it is sure", withdrawn: "The teacher again", teacher: "The teacher" };

function card(title, facts, ...rest) {
  const rows = facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  return element("div", { class: "card" }, element("h2", {}, title), element("dl", {}, rows), ...rest);
}

function learningFacts(learning) {
  if (!learning) return [];
  const saved = `${learning.calls_saved.toLocaleString("en")} of ${learning.requests.toLocaleString("en")}`;
  return [["Learning", STATES[learning.state]], ["Calls saved", saved]];
}

function questionCard(question) {
  const audit = `${question.differed} of ${question.audited} differ`;
  const facts = [["Answered by", STAGES[question.stage]], ["Student's share", percent(question.share)], ["Audit", audit]];
  return card(question.id, facts, element("p", { class: "hint" }, question.detail));
}

function routeCard(route) {
  const larger = route.escalates_to;
  const facts = [
    ["Serving", route.model],
    ["Replicas", String(route.replicas)],
    ...(larger ? [["Escalates to", larger.model], ...(larger.replicas === null ? [] : [["Its replicas", String(larger.replicas)]])] : []),
    ...learningFacts(route.learning),
    ...canaryFacts(route.canary),
  ];
  return [card(route.name, facts), ...(route.learning?.questions ?? []).map(questionCard)];
}

function alertsOf(status) {
  const alerts = status.alerts.map(({ route, reason, message }) =>
    notice("bad", element("b", {}, `${[route, reason].filter(Boolean).join(", ")}: `), message),
  );
  const losses = status.lost_processes
    .slice(-3)
    .map((lost) => notice("warn", `The endpoint lost one ${lost.role} process, on ${lost.node}, at ${new Date(lost.time).toLocaleString("en-GB")}.`));
  return [...(alerts.length ? alerts : [notice("good", "No alerts.")]), ...losses];
}

// Only on a change, or a screen reader would repeat it, and selected text would be lost.
function update(id, nodes) {
  const text = nodes.map((node) => node.textContent).join("");
  if (byId(id).textContent !== text) byId(id).replaceChildren(...nodes);
}

function addPoint(figures) {
  const time = Date.now();
  points = [...points.filter((point) => time - point.time <= SHOWN_MS), { time, ...figures }];
  byId("charts").replaceChildren(...CHARTS.map((settings) => chart(settings, points)));
}

function addReading(now) {
  const gap = now.time - (lastReading?.time ?? 0);
  if (gap < MIN_GAP_MS) return;
  addPoint((gap <= MAX_GAP_MS && between(lastReading, now)) || { isBreak: true });
  lastReading = now;
}

export function showOutage() {
  update("alerts", [notice("warn", "Until the endpoint reports again, its alerts and what it serves are unknown.")]);
  update("serving", []);
  lastReading = undefined;
  addPoint({ isBreak: true, isOutage: true });
}

// Returns each name under which a model is served, with the version that it has now.
export async function refresh() {
  const status = JSON.parse(await call("status"));
  addReading(reading(await call("metrics")));
  update("alerts", alertsOf(status));
  update("serving", status.models.flatMap(routeCard));
  const ingresses = status.ingresses === 1 ? "1 ingress" : `${status.ingresses} ingresses`;
  update("footnote", [new Text(`The charts cover all models and ${ingresses}, from when you opened the console. Red marks a time when the endpoint did not report.`)]);
  return status.models.map((route) => [route.name, route.model]);
}
