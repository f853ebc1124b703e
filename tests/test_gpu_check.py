"""The GPU check's driver. Its stages are rehearsed by `python benchmarks/gpu_check.py --smoke`."""

import json
import os
import sys

from benchmarks.gpu_check import check


def test_a_crash_or_a_hang_loses_no_figure_and_no_other_stage(tmp_path):
    scripts = {
        "crashes": "print('early figure', flush=True); import os; os._exit(9)",
        "hangs": "import time; time.sleep(600)",
        "works": "print('late figure')",
    }
    commands = {stage: [sys.executable, "-c", script] for stage, script in scripts.items()}
    assert not check(commands, {"crashes": 60, "hangs": 0.2, "works": 60}, os.environ, tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert [entry["result"] for entry in report.values()] == ["FAILED", "TIMED OUT", "passed"]
    assert (report["crashes"]["output"][0], report["works"]["output"][0]) == ("early figure", "late figure")
