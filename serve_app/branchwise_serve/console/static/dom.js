// Building the page. A string only ever becomes a text node or an attribute's value.

import { stringify } from "./json.js";

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const element = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

export const hint = (text) => element("span", { class: "hint" }, text);

export const notice = (kind, ...children) => element("p", { class: `notice ${kind}` }, ...children);

export const asText = (content) => (typeof content === "string" ? content : stringify(content));

// Isolated, so that right-to-left text cannot reorder what stands beside it. It may wrap after an underscore.
export const quoted = (content) =>
  element("bdi", {}, asText(content).split(/(?<=_)/).flatMap((part, index) => [index > 0 && element("wbr"), part]));

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export const milliseconds = (ms) => `${ms.toLocaleString("en", { maximumFractionDigits: ms < 10 ? 1 : 0 })} ms`;
