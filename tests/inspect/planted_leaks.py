#!/usr/bin/env python3
"""Under `gpuarena run`, the leak report, the trace and the page name each leak of the given build of leaks.cpp."""

import csv
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

if "Backend cuda\n  device" not in subprocess.check_output(["gpuarena", "info", "--backend", "cuda"], text=True):
    print("skipped: no GPU")
    sys.exit(77)

lines = enumerate(Path(__file__).with_name("leaks.cpp").read_text().splitlines(), 1)
leaks = {line.split()[-1]: number for number, line in lines if "// leak in" in line}
amounts = {"solve_step": "20 MiB in 20 blocks", "load_mesh": "7 MiB in 1 block", "Tables::Tables": "3 MiB in 1 block"}
sites = {name: rf"{name} \(\S*leaks.cpp:{leaks[name]}\)" for name in amounts}

with tempfile.TemporaryDirectory() as folder:
    trace, page = Path(folder, "t.csv"), Path(folder, "report.html")
    command = ["gpuarena", "run", "--call-stacks", "--leak-report", "--trace", trace, "--", sys.argv[1]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=50)
    print(result.stderr)
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert "30 MiB in 22 blocks of GPU memory was never freed" in result.stderr
    frames = [row["Frames"] for row in csv.DictReader(trace.open()) if row["Frames"]]
    for name, site in sites.items():
        assert re.search(f"{amounts[name]}\n +{site}", result.stderr), name
        assert sum(bool(re.match(site, cell)) for cell in frames) == 1, (name, frames)

    subprocess.run(["gpuarena", "report", trace, "-o", page], check=True)
    report = json.loads(page.read_text("utf-8").split('type="application/json">')[1].split("</script>")[0])
    never_freed = [row["name"] for row in report["never_freed"]["rows"]]
    growing = [report["frames"][report["sites"][row["site"]]["name"]] for row in report["growing"]]
    print(f"never freed: {never_freed}\ngrowing: {growing}")
    assert all(re.fullmatch(site, name) for site, name in zip(sites.values(), never_freed[:3], strict=True))
    assert growing == never_freed[:1]
