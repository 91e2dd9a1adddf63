// A line chart of the last minutes.

import { element, shape } from "./dom.js";

export const SHOWN_MS = 3 * 60_000;
const PLOT = { left: 56, top: 8, width: 258, height: 100 };
const CLASSES = ["first", "second"];

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 10].find((factor) => unit * factor >= value);
}

// `series` maps a key of the points to its name. A point whose value is null leaves a gap.
export function chart({ title, series, format, top }, points) {
  const keys = Object.keys(series);
  const highest = top ?? roundedUp(Math.max(1, ...points.flatMap((point) => keys.map((key) => point[key] ?? 0))));
  const now = points.at(-1)?.time;
  const x = (time) => PLOT.left + PLOT.width * (1 - (now - time) / SHOWN_MS);
  const y = (value) => PLOT.top + PLOT.height * (1 - value / highest);

  const grid = [0, highest / 2, highest].flatMap((value) => [
    shape("line", { class: "grid", x1: PLOT.left, x2: PLOT.left + PLOT.width, y1: y(value), y2: y(value) }),
    shape("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value).replace(".0", "")),
  ]);
  const lines = keys.map((key, place) => {
    const steps = points.map((point, number) => {
      if (point[key] === null) return "";
      const isJoined = number > 0 && points[number - 1][key] !== null;
      return `${isJoined ? "L" : "M"}${x(point.time)},${y(point[key])}h0`;
    });
    return shape("path", { class: `series ${CLASSES[place]}`, d: steps.join("") });
  });
  const latest = keys.map((key, place) => {
    const value = points.findLast((point) => point[key] !== null)?.[key];
    return element("span", { class: CLASSES[place] }, element("b", {}, value === undefined ? "–" : format(value)), ` ${series[key]}`);
  });
  const bottom = PLOT.top + PLOT.height + 16;
  return element(
    "figure",
    { class: "card" },
    element("figcaption", {}, title),
    element("p", { class: "latest" }, latest),
    shape(
      "svg",
      { viewBox: "0 0 320 130", "aria-hidden": "true" },
      grid,
      lines,
      shape("text", { x: PLOT.left, y: bottom }, `${SHOWN_MS / 60_000} minutes ago`),
      shape("text", { x: PLOT.left + PLOT.width, y: bottom, "text-anchor": "end" }, "now"),
    ),
  );
}
