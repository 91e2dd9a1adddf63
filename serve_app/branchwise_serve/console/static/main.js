// Which page shows, and asking for a key.

import { KeyRefused, hasKey, useKey } from "./api.js";
import { byId } from "./dom.js";
import { loadModels } from "./try.js";
import { refresh } from "./watch.js";

const REFRESH_MS = 2000;

let isAdmitted = false;

const currentPage = () => (location.hash === "#watch" ? "watch" : "try");

function showPage() {
  for (const name of ["try", "watch"]) {
    const isCurrent = name === currentPage();
    byId(name).hidden = !(isAdmitted && isCurrent);
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = isCurrent ? "page" : null;
  }
}

function fail(error) {
  if (error instanceof KeyRefused) {
    isAdmitted = false;
    showPage();
    byId("sign-in").hidden = false;
    byId("wrong-key").hidden = !hasKey();
    byId("key").focus();
    byId("key").select();
  } else {
    byId("fault").textContent = error.message;
    byId("fault").hidden = false;
  }
}

async function enter() {
  await loadModels();
  isAdmitted = true;
  byId("sign-in").hidden = true;
  byId("fault").hidden = true;
  showPage();
  if (currentPage() === "try") byId("state").focus();
  else await refresh();
}

async function keepWatching() {
  if (isAdmitted && currentPage() === "watch" && !document.hidden) {
    await refresh().then(() => (byId("fault").hidden = true), fail);
  }
  setTimeout(keepWatching, REFRESH_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  enter();
});
addEventListener("hashchange", () => (isAdmitted ? enter() : showPage()));
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  fail(event.reason);
});

showPage();
enter();
keepWatching();
