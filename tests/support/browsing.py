"""A headless Chromium that reaches nothing but loopback."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

WAITING_MS = 120_000
# It leads to loopback, but the browser trusts it no more than another machine.
OTHER_HOST = "console.test"
# Lists the text outside the window or its own cell, box or chart, and each box that scrolls sideways.
_CUT_OFF = """() => {
  const faults = [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, range = new Range();
    if (!node.data.trim() || !parent.checkVisibility() || parent.closest("title, textarea, select")) continue;
    range.selectNode(node);
    const box = range.getBoundingClientRect();
    const frame = parent.closest("td, th, svg, li, .bar > *, .card, body").getBoundingClientRect();
    const right = Math.min(frame.right, document.documentElement.clientWidth);
    if (box.left < Math.max(frame.left, 0) - 1 || box.right > right + 1) faults.push(node.data);
  }
  for (const box of document.querySelectorAll("*")) {
    const clips = box === document.documentElement || getComputedStyle(box).overflowX !== "visible";
    const scrolls = box.scrollWidth > box.clientWidth + 1 && !box.matches("input, select");
    if (clips && scrolls) faults.push(box.tagName);
  }
  return faults;
}"""
# Lists the numbers, and the words of up to 16 letters, that are split over two lines.
_BROKEN = """(boxes) => boxes.flatMap((box) => {
  const words = [], walker = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/(?<![a-z])[a-z]{2,16}(?![a-z])|\\d[\\d.,]*\\d/gi)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((line) => line.top)).size > 1) words.push(word[0]);
    }
  }
  return words;
})"""


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Install Chromium, and put it on PATH.")
    expect.set_options(timeout=WAITING_MS)
    with sync_playwright() as playwright:
        rules = f"MAP {OTHER_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        arguments = [f"--host-resolver-rules={rules}", "--disable-quic", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=path, args=arguments)
        yield browser
        browser.close()


def find_cut_off(page):
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    return page.evaluate(_CUT_OFF)


def find_broken_words(locator):
    return locator.evaluate_all(_BROKEN)
