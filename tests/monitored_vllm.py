"""Writes vLLM's /metrics page at three moments into a folder: `start`, `healthy` and `faulty`.

It runs as a process of its own, because prometheus_client reads PROMETHEUS_MULTIPROC_DIR on import.
"""

import itertools
import sys
import time
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from specrl.engine.control.folder import ControlFolder
from specrl.engine.control.state import Choice, State, Trial
from specrl.engine.vllm.environment import Environment
from specrl.engine.vllm.serving import Serving
from tests.vllm_fakes import FakeScheduler, fake_setup, play

PASS_SECONDS = 0.01  # at any depth, so that two accepted tokens a step are a speed-up of nearly 3


def write_pages(folder):
    control, now, names = ControlFolder(folder / "control"), [0.0], itertools.count()
    control.path.mkdir()
    environment = Environment.read({"SPECRL_CONTROL": str(control.path)})
    serving = Serving(fake_setup(asynchronous=False), environment, lambda: now[0])
    scheduler = FakeScheduler(serving, asynchronous=False)
    update = scheduler.update_from_output

    def timed(*outputs):
        now[0] += PASS_SECONDS
        update(*outputs)

    scheduler.update_from_output = timed

    def serve_until(name, **labels):
        deadline = time.monotonic() + 20
        while not (REGISTRY.get_sample_value(f"specrl_{name}", labels | {"engine": "0"}) or 0) > 0:
            assert time.monotonic() < deadline and not serving.is_bypassed, f"waited in vain for {name}"
            scheduler.add(str(next(names)), 4, 13, slo_tpot=0.6 * PASS_SECONDS)
            play(scheduler, asynchronous=False)

    def compare(baseline, candidate):
        trial = Trial("compare", Choice(candidate), stretch_seconds=0.3)
        control.write_state(State(Choice(baseline), trial=trial))

    def save(moment):
        MultiProcessCollector(registry := CollectorRegistry())
        (folder / moment).write_bytes(generate_latest(registry))

    control.write_state(State(Choice("fixed:2")))
    serve_until("controller_info", role="baseline", controller="fixed:2")
    save("start")
    compare("off", "fixed:2")
    serve_until("measured_share_met_gain", role="candidate", bound="low")
    save("healthy")
    compare("fixed:2", "off")
    serve_until("candidate_stopped")
    control.state_file.write_text("{")
    serve_until("control_problems")
    serving._report.recorded("lost", 3)
    serving._report.bypassed()
    save("faulty")
    serving.close()


if __name__ == "__main__":
    write_pages(Path(sys.argv[1]))
