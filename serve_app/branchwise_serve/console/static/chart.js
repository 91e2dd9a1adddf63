// A line chart of the last minutes.

import { element, shape } from "./dom.js";

export const SHOWN_MS = 3 * 60_000;
const PLOT = { left: 56, top: 8, width: 258, height: 100 };
const CLASSES = ["first", "second"];
const RADII = [2.5, 4];

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 10].find((factor) => unit * factor >= value);
}

// `series` maps a key of the points to its name. A point with no value for it leaves a gap.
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
  const lines = keys.flatMap((key, place) => {
    const has = (index) => Number.isFinite(points[index]?.[key]);
    const steps = points.map((point, index) => (has(index) ? `${has(index - 1) ? "L" : "M"}${x(point.time)},${y(point[key])}` : ""));
    const lone = points.filter((_, index) => has(index) && !has(index - 1) && !has(index + 1));
    return [
      shape("path", { class: `series ${CLASSES[place]}`, d: steps.join("") }),
      ...lone.map((point) => shape("circle", { class: CLASSES[place], cx: x(point.time), cy: y(point[key]), r: RADII[place] })),
    ];
  });
  const outages = points.flatMap((point, index) => {
    const left = x((points[index - 1] ?? point).time);
    return point.isOutage ? [shape("rect", { class: "outage", x: left, y: PLOT.top, width: x(point.time) - left, height: PLOT.height })] : [];
  });
  // What came before a break may be another process's.
  const unbroken = points.slice(points.findLastIndex((point) => point.isBreak) + 1);
  const latest = keys.map((key, place) => {
    const value = unbroken.findLast((point) => Number.isFinite(point[key]))?.[key];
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
      outages,
      grid,
      lines,
      shape("text", { x: PLOT.left, y: bottom }, `${SHOWN_MS / 60_000} minutes ago`),
      shape("text", { x: PLOT.left + PLOT.width, y: bottom, "text-anchor": "end" }, "now"),
    ),
  );
}
