// Which page shows, asking for a key, and keeping both pages up to date.

import { KeyRefused, hasKey, useKey } from "./api.js";
import { byId } from "./dom.js";
import { loadModels } from "./try.js";
import { refresh, showOutage } from "./watch.js";

const REFRESH_MS = 2000;

let isAdmitted = false;
let needsKey = false;
let loadedFor;

const currentPage = () => (location.hash === "#watch" ? "watch" : "try");

function showPage() {
  for (const name of ["try", "watch"]) {
    const isCurrent = name === currentPage();
    byId(name).hidden = !(isAdmitted && isCurrent);
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = isCurrent ? "page" : null;
  }
  byId("sign-in").hidden = !needsKey;
  if (!byId("try").hidden) byId("state").focus();
}

function showFault(message) {
  if (byId("fault").textContent !== message) byId("fault").textContent = message;
  byId("fault").hidden = !message;
}

function fail(error) {
  if (!(error instanceof KeyRefused)) return showFault(error.message);
  [isAdmitted, needsKey] = [false, true];
  showFault("");
  showPage();
  byId("wrong-key").hidden = !hasKey();
  byId("key").focus();
  byId("key").select();
}

// Watch takes readings on either page, so that its charts show the traffic that Try caused.
async function update() {
  try {
    const [watched] = await Promise.allSettled([refresh()]);
    if (watched.reason) showOutage();
    // An endpoint that has lost its figures can still answer, so Try does not depend on them.
    if (watched.reason || String(watched.value) !== loadedFor) await loadModels(watched.value?.map(([name]) => name));
    loadedFor = String(watched.value);
    if (!isAdmitted) {
      [isAdmitted, needsKey] = [true, false];
      showPage();
    }
    showFault(watched.reason?.message ?? "");
  } catch (error) {
    fail(error);
  }
}

async function keepUpdating() {
  if (!needsKey && !document.hidden) await update();
  setTimeout(keepUpdating, REFRESH_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  update();
});
addEventListener("hashchange", showPage);
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  fail(event.reason);
});

showPage();
keepUpdating();
