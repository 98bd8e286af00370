#!/usr/bin/env python3
"""Opens the pages of `gpuarena report` in a real browser. Skipped without Chromium or Chrome (or $BROWSER)."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from urllib.parse import unquote

NAMES = [os.environ.get("BROWSER", ""), "chromium", "chromium-browser", "google-chrome"]
BROWSER = next(filter(None, map(shutil.which, NAMES)), None)
FLAGS = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
MIB = 1 << 20

BEFORE = "<script>const errors = []; addEventListener('error', (event) => errors.push(event.message));</script>"
# Uses the page as a person would, with `steps`, and leaves what it saw in the title.
AFTER = """<script type="module">
const one = (selector) => document.querySelector(selector);
const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
function pointAt(selector, x, y) {
  const box = one(selector).getBoundingClientRect();
  const where = { clientX: box.left + x * box.width, clientY: box.top + y * box.height };
  one(selector).dispatchEvent(new PointerEvent("pointermove", where));
  return one("#tip").hidden ? null : one("#tip").textContent;
}
function painted(selector) {
  const { data } = one(selector).getContext("2d").getImageData(0, 0, one(selector).width, one(selector).height);
  return data.filter((_, at) => at % 4 == 0 && data[at] == 0x7f && data[at + 2] == 0xf5).length / (data.length / 4);
}
function press(selector, ...keys) {
  one(selector).focus();
  keys.forEach((key) => document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true })));
}
function type(text) {
  press("body", "/");
  Object.assign(document.activeElement, { value: text }).dispatchEvent(new Event("input"));
}
const seen = { figures: texts("dd.figure"), headings: texts("h2"), notes: texts("#notes li") };
try { STEPS } catch (error) { errors.push(error.stack); }
Object.assign(seen, {
  strangers: document.querySelectorAll("img, b").length, tooWide: document.body.scrollWidth > innerWidth,
  requests: performance.getEntriesByType("resource").length, elements: document.querySelectorAll("*").length, errors,
});
document.title = encodeURIComponent(JSON.stringify(seen));
</script>"""
HOSTILE = ["</script><img src=x onerror=errors.push('ran')>", "<!--<script> <b>&amp; /*SCRIPT*/ /*DATA*/", "__proto__"]


def look_at(rows, steps, *flags):
    with tempfile.TemporaryDirectory() as folder:
        trace, page = Path(folder, "trace"), Path(folder, "page.html")
        with trace.open("w", newline="", encoding="utf-8") as file:
            if isinstance(rows, dict):
                json.dump(rows, file)
            else:
                csv.writer(file).writerows([("Action", "Pointer", "Size", "Label", "Frames"), *rows])
        subprocess.run(["gpuarena", "report", trace, "-o", page, *flags], check=True)
        size = page.stat().st_size
        text = page.read_text("utf-8").replace("<body>", "<body>" + BEFORE, 1)
        page.write_text(text + AFTER.replace("STEPS", steps), "utf-8")
        command = [BROWSER, *FLAGS.split(), f"--user-data-dir={folder}/profile", "--dump-dom", page.as_uri()]
        # Chromium refuses to run as root with its sandbox.
        command += ["--no-sandbox"] * (os.geteuid() == 0)
        shown = subprocess.run(command, check=True, capture_output=True, timeout=100).stdout.decode()
    return {**json.loads(unquote(re.search("<title>(.*?)</title>", shown)[1])), "size": size}


class ReportPage(unittest.TestCase):
    def look_at(self, rows, steps="", *flags):
        seen = look_at(rows, steps, *flags)
        self.assertEqual((seen["errors"], seen["requests"], seen["tooWide"], seen["strangers"]), ([], 0, False, 0))
        return seen

    def test_figures_and_charts_show_the_trace_and_labels_stay_text(self):
        labels = [*HOSTILE, 'größe "\u2028" ' + "w" * 150]
        rows = [("allocate", hex((at + 1) << 32), (64 >> at) * MIB, label) for at, label in enumerate(labels)]
        steps = """Object.assign(seen, {
          labels: texts("#by_label td:first-child"), leaks: texts("#never_freed td:first-child"),
          timelineTip: pointAt("#timeline", 0.99, 0.9), mapTip: pointAt("#map", 0.001, 0.01),
          painted: [painted("#timeline"), painted("#map")] })"""
        seen = self.look_at([*rows, ("free", hex(1 << 32), 64 * MIB, ""), ("free", "0x5", 1, "")], steps)
        self.assertEqual(seen["figures"], ["120 MiB", "120 MiB", "120 MiB", "56 MiB"])
        self.assertEqual(seen["labels"], labels)
        self.assertEqual([heading[13:] for heading in seen["headings"][-3:]], ["by address", "by label", "by size"])
        self.assertEqual(seen["leaks"][0], "32 MiB · " + labels[1])
        self.assertIn("line 7", seen["notes"][0])
        life = "32 MiB, allocated at call 2 (line 3), never freed"
        self.assertEqual(seen["timelineTip"], f"call 5\nlive 56 MiB\nheld 120 MiB\n\n{labels[1]}\n{life}")
        self.assertEqual(seen["mapTip"], labels[0] + "\n64 MiB at 0x100000000\nline 2")
        self.assertGreater(min(seen["painted"]), 0.3)

    def test_the_keyboard_picks_zooms_and_searches_and_functions_stay_text(self):
        leak, library = HOSTILE[0] + " (a.cu:5)", "resize (/usr/include/v.h:1)"
        rows = []
        for step in range(1, 21):
            rows.append(("allocate", hex(step << 32), MIB, "", rf"{library}\x0a{leak}\x0amain (a.cu:9)"))
            rows.append(("allocate", "0x1000", 30 * MIB, "", r"solve (a.cu:7)\x0amain (a.cu:9)"))
            rows.append(("free", "0x1000", 30 * MIB))
        steps = """
          const look = () => [texts("#moment")[0], ...texts("#flame button")];
          seen.peak = look(); seen.growing = texts("#growing summary");
          press("#timeline", "Home", "ArrowRight", "ArrowRight", "ArrowRight"); seen.early = look();
          press("#timeline", "ArrowUp", "ArrowUp", "+", "+"); seen.block = texts("#block")[0];
          seen.zoomed = one("#timeline").dataset.calls;
          press("#timeline", "p"); press("#flame [tabindex='0']", "ArrowDown", "ArrowDown", "ArrowRight");
          document.activeElement.click(); seen.inside = texts("#flame button");
          one("#libraries").click(); seen.whole = texts("#flame button");
          type("SOLVE"); seen.found = [...texts("#found, .match, #by_site summary"), ...texts("#never_freed .rows")];"""
        seen = self.look_at(rows, steps, "--calls", "..60")
        callers = ["all · 50 MiB", "main (a.cu:9) · 50 MiB"]
        expected = ["Live at call 59, the peak: 50 MiB", *callers, "solve (a.cu:7) · 30 MiB", leak + " · 20 MiB"]
        self.assertEqual((seen["peak"], seen["growing"]), (expected, [leak]))
        self.assertEqual((seen["early"][0], seen["early"][3:]), ("Live at call 4: 2 MiB", [leak + " · 2 MiB"]))
        life = "1 MiB, allocated at call 4 (line 5), never freed"
        self.assertEqual((seen["block"], seen["zoomed"]), (f"{life}\n{library}\n{leak}\nmain (a.cu:9)", "3..18"))
        self.assertEqual(seen["inside"], [*reversed(callers), leak + " · 20 MiB"])
        self.assertEqual(seen["whole"][-1], "resize (v.h:1) · 20 MiB")
        found = ["30 MiB of the live memory matches, 60.0%", "solve (a.cu:7) · 30 MiB", "solve (a.cu:7)"]
        self.assertEqual(seen["found"], [*found, "Nothing matches the search."])

    def test_a_dump_shows_its_failure_and_no_timeline(self):
        dump = json.loads(Path(__file__).with_name("snapshot-1.json").read_text("utf-8"))
        dump["failure"] = HOSTILE[0]
        dump["device_memory"]["by_call_stack"] = [{"id": 4, "name": "grow (a.cu:2)\nmain (a.cu:9)"}]
        dump["device_memory"]["live_blocks"][0]["call_stack"] = 4
        seen = self.look_at(dump, 'seen.texts = texts("#failure, #by_site summary")')
        self.assertEqual(seen["figures"], ["4 MiB", "6 MiB", "0 B", "64 MiB", "64 B"])
        self.assertEqual((seen["headings"][0], seen["texts"][:2]), ("Live: 4 MiB", [HOSTILE[0], "grow (a.cu:2)"]))

    def test_a_trace_with_no_calls_draws_an_empty_page(self):
        seen = self.look_at([])
        self.assertEqual((seen["figures"], seen["headings"]), (["0 B"] * 4, []))

    def test_very_many_blocks_and_labels_make_a_small_page(self):
        rows = (("allocate", hex(1024 * at), 512, f"{at:<<250}") for at in range(1, 100_001))
        seen = self.look_at(rows, 'seen.labels = texts("#by_label td:first-child")')
        self.assertEqual(seen["labels"][-1], "99900 others")
        self.assertLess(seen["size"], 10 * MIB)
        self.assertLess(seen["elements"], 5000)


if __name__ == "__main__":
    if not BROWSER:
        print("skipped: no Chromium or Chrome on PATH")
        sys.exit(77)
    unittest.main()
