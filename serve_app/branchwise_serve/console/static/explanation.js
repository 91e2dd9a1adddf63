// The parts of a state that decided an answer, marked in the state's own text.

import { asText, element, quoted } from "./dom.js";

const CONTEXT_CHARACTERS = 100;

function shortened(characters, followsSpan, precedesSpan) {
  const [head, tail] = [CONTEXT_CHARACTERS * followsSpan, CONTEXT_CHARACTERS * precedesSpan];
  if (characters.length <= head + tail) return characters.join("");
  return `${characters.slice(0, head).join("")} … ${characters.slice(characters.length - tail).join("")}`;
}

function marked(text, spans) {
  const characters = [...text]; // a span counts code points, and a string's own indices do not
  const pieces = [];
  let done = 0;
  for (const span of spans.toSorted((one, other) => (one.start ?? 0) - (other.start ?? 0))) {
    const [start, end] = [Math.max(done, span.start ?? 0), span.end ?? characters.length];
    if (end <= start) continue;
    pieces.push(shortened(characters.slice(done, start), done > 0, true));
    pieces.push(element("mark", {}, characters.slice(start, end).join("")));
    done = end;
  }
  return element("bdi", {}, pieces, shortened(characters.slice(done), true, false));
}

function passage(state, spans) {
  const path = spans[0].path ?? [];
  const value = path.reduce((parent, step) => (parent instanceof Map ? parent.get(step) : parent[step]), state);
  const name = path.length > 0 && element("b", {}, quoted(path.join(".")), ": ");
  return element("p", { class: "passage" }, name, marked(asText(value), spans));
}

const points = (effect) => `${(100 * effect).toFixed(1)} points`;

function effectOf({ text, path, effect }) {
  const name = path?.length ? [quoted(path.join(".")), ": "] : [];
  return element("li", {}, element("span", {}, name, element("q", {}, quoted(text))), element("span", {}, points(effect)));
}

function effects(spans) {
  const say = (text) => element("p", { class: "hint" }, text);
  if (spans[0].together) return say(`Without all the marked parts at once, the answer's probability falls by ${points(spans[0].effect)}.`);
  return [say("Without each marked part, the answer's probability falls by:"), element("ul", {}, spans.map(effectOf))];
}

export function explanation(state, spans) {
  if (!spans?.length) {
    return element("p", { class: "why hint" }, spans ? "No small part of the state decided this." : "This answer came with no explanation.");
  }
  const byPath = Map.groupBy(spans, (span) => JSON.stringify(span.path ?? []));
  return element(
    "div",
    { class: "why" },
    [...byPath.values()].map((own) => passage(state, own)),
    effects(spans),
  );
}
