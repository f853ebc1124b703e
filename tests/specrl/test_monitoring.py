"""The dashboard and the alerts, in a real Prometheus that scrapes both servers on loopback."""

import contextlib
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from specrl.engine.control.comparison import Comparison, Sums, Tally
from specrl.engine.control.folder import ControlFolder
from specrl.engine.control.state import Choice, State
from specrl.engine.policy.rules import OFF
from specrl.server.metrics import Metrics
from tests.serving import ALLOW_COMPLETIONS, serving, wait_for
from tests.tiny import open_tiny

ROOT = Path(__file__).parents[2]
PROMETHEUS = shutil.which("prometheus", path=ROOT / ".venv-prometheus/bin") or shutil.which("prometheus")
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
ALERTS = ROOT / "monitoring/alerts.yml"
KEY = {"Authorization": "Bearer sesame"}
MINUTE_MS = 200  # in a second copy of the rules, whose waits a test can sit out
pytestmark = [
    ALLOW_COMPLETIONS,
    pytest.mark.skipif(not PROMETHEUS, reason="needs prometheus, which `make test` gets with micromamba"),
]

# Each befalls one of two replicas, in a job that is named after the alert.
FAULTS = {
    "SpecrlFallback": lambda metrics: metrics.fallen_back.set(1),
    "SpecrlControlProblems": lambda metrics: metrics.show_control(problems=1, is_stopped=False),
    "SpecrlCandidateStopped": lambda metrics: metrics.show_control(problems=0, is_stopped=True),
    "SpecrlBaselinesDiffer": lambda metrics: metrics.show_controllers("off", None),
    "SpecrlRecordingsLost": lambda metrics: metrics.count_recordings("lost", 1),
    "SpecrlStepsFail": lambda metrics: metrics.failed_steps.inc(),
    "SpecrlEngineUnhealthy": lambda metrics: metrics.healthy.set(0),
}
IN_VLLM = {"SpecrlFallback", "SpecrlControlProblems", "SpecrlCandidateStopped", "SpecrlRecordingsLost"}


@contextlib.contextmanager
def showing(pages):
    """Serves `pages[name]()` at /name."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(pages[self.path[1:]]())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def running(command, log, **settings):
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def prometheus(folder, jobs):
    """Yields a function that calls its API."""
    hurried = re.sub(r"\b(\d+)m\b", lambda found: f"{int(found[1]) * MINUTE_MS}ms", ALERTS.read_text())
    (folder / "hurried.yml").write_text(hurried)
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": [str(ALERTS), "hurried.yml"],
        "scrape_configs": jobs,
    }
    (folder / "config.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command, log = [PROMETHEUS, "--config.file=config.yml", f"--web.listen-address={address}"], folder / "log"
    with (
        running(command, log, cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client,
    ):

        def call(path, **params):
            answer = client.get(path, params=params).json()
            assert answer["status"] == "success", answer
            return answer["data"]

        wait_for(lambda: process.poll() is not None or "Server is ready" in log.read_text())
        assert process.poll() is None, log.read_text()
        yield call


def alerts_of(call, file):
    (group,) = (group for group in call("rules")["groups"] if Path(group["file"]).name == file)
    assert {rule["name"] for rule in group["rules"] if rule["health"] != "err"} == FAULTS.keys()
    return {(rule["name"], one["labels"]["job"]): one for rule in group["rules"] for one in rule["alerts"]}


def firing(alerts):
    return {key for key, alert in alerts.items() if alert["state"] == "firing"}


def panel_data(call, job):
    """By the panel's title, for each query, the values by their legend."""

    def series(target):
        query = target["expr"].replace("$__rate_interval", "1m").replace("$job", job)
        legend = target.get("legendFormat", "{{role}} {{controller}}").removeprefix("{{job}}").strip()
        return {
            re.sub(r"{{(\w+)}}", r"{\1}", legend).format(**one["metric"]): float(one["value"][1])
            for one in call("query", query=query.replace("$instance", ".+"))["result"]
        }

    return {panel["title"]: list(map(series, panel["targets"])) for panel in DASHBOARD["panels"]}


@pytest.fixture(scope="module")
def seen(tmp_path_factory, tiny_target, tiny_draft):
    """What Prometheus says while all is well, and then after the faults."""
    folder, seen = tmp_path_factory.mktemp("monitoring"), SimpleNamespace()
    for name in ("multiprocess", "control-serve"):
        (folder / name).mkdir()
    costs = sum((Sums.of(1.25 + 0.05 * (-1) ** pair, 1) for pair in range(40)), Sums())
    shares = sum((Sums.of(0.9 + 0.05 * (-1) ** pair, 0.8) for pair in range(40)), Sums())
    control = ControlFolder(folder / "control-serve")
    control.write_state(State(Choice("fixed:2", proof=Comparison("off", "fixed:2", Tally(costs, shares)))))
    replicas = {name: Metrics() for name in (*FAULTS, "sound")}
    for metrics in replicas.values():
        metrics.show_controllers("earlier", None)
        metrics.show_controllers("auto", ("compare", "fixed:2"))
    pages = {name: metrics.render for name, metrics in replicas.items()} | {"vllm": bytes}
    pages["gone"], pages["stranger"] = pages["sound"], lambda: b"no metrics"
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(folder / "multiprocess")}

    with contextlib.ExitStack() as stack:
        command, log = [sys.executable, "-m", "tests.monitored_vllm", folder], folder / "vllm.log"
        vllm = stack.enter_context(running(command, log, cwd=ROOT, env=environment))
        engine = open_tiny(tiny_target, tiny_draft, max_batch_size=4)
        server = stack.enter_context(serving(engine, OFF, api_key="sesame", control=control.path))
        address = stack.enter_context(showing(pages))

        def job(name, *paths):
            labels = [{"__metrics_path__": f"/{path}", "instance": path} for path in paths]
            return {"job_name": name, "static_configs": [{"targets": [address], "labels": x} for x in labels]}

        serve = {
            "job_name": "serve",
            "authorization": {"credentials": "sesame"},
            "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
        }
        jobs = [serve, *(job(name, name) for name in ("vllm", "gone", "stranger"))]
        jobs += [job(name, name, "sound") for name in FAULTS]
        call = stack.enter_context(prometheus(folder, jobs))

        def wait_for_scrapes():
            """Long enough for a rate, and for the rules to have seen the pages as they are now."""
            query = "min(count_over_time(up[1h]))"

            def scrapes():
                return sum(float(one["value"][1]) for one in call("query", query=query)["result"])

            enough = scrapes() + 4
            wait_for(lambda: scrapes() >= enough)

        assert vllm.wait() == 0, log.read_text()
        wait_for(
            lambda: httpx.get(f"{server.url}/metrics", headers=KEY, trust_env=False).text.count("fixed:2")
        )
        for moment in ("start", "healthy"):
            pages["vllm"] = (folder / moment).read_bytes
            server.complete(max_tokens=24)
            wait_for_scrapes()
        seen.panels = {name: panel_data(call, name) for name in ("serve", "vllm")}
        seen.unknown = call("query", query='specrl_measured_speedup{job="vllm", role="baseline"}')["result"]
        seen.jobs = call("label/job/values", **{"match[]": "specrl_controller_info"})
        seen.early_alerts = call("query", query="count_over_time(ALERTS[1h])")["result"]

        pages["vllm"] = (folder / "faulty").read_bytes
        pages["gone"] = pages["stranger"]  # whose scrapes fail, but which never was a server of ours
        for name, fault in FAULTS.items():
            fault(replicas[name])
        seen.fired = {}
        for _ in range(4):  # longer than any hurried wait
            wait_for_scrapes()
            alerts = alerts_of(call, "hurried.yml")
            seen.fired |= {key: alerts[key] for key in firing(alerts)}
        seen.unhurried = firing(alerts_of(call, ALERTS.name))
        seen.trouble = panel_data(call, "vllm")["Servers in trouble"]
    return seen


@pytest.mark.parametrize(("job", "other"), [("serve", "(vLLM)"), ("vllm", "(specrl serve)")])
def test_each_query_has_data_unless_its_panel_names_the_other_server(seen, job, other):
    panels = seen.panels[job]
    for title, queries in panels.items():
        for values in queries:
            assert bool(values) != title.endswith(other), title
            assert all(0 <= value < math.inf for value in values.values()), title
    assert sum(panels["Depths"][0].values()) == pytest.approx(1)
    assert panels["Depths"][0]["depth 2"] > 0 and 0 < panels["Accepted tokens a step"][0][""] <= 2
    assert all(value > 0 for value in panels["Load"][0].values())
    assert not any(value for values in panels["Servers in trouble"] for value in values.values())


def test_the_dashboard_shows_a_promoted_baseline_of_specrl_serve(seen):
    panels = seen.panels["serve"]
    assert panels["Which controller runs where"] == [{"baseline fixed:2": 1}]
    for title, true in (("Measured speed-up", 1.25), ("Measured gain in targets met", 0.1)):
        (gain,) = panels[title]
        assert len(gain) == 3 and gain["baseline estimate"] == pytest.approx(true)
        assert gain["baseline low"] < true < gain["baseline high"]
    assert all(0 <= share <= 1 for share in panels["Acceptance by position (specrl serve)"][0].values())


def test_the_dashboard_shows_a_comparison_in_vllm(seen):
    panels = seen.panels["vllm"]
    assert panels["Which controller runs where"] == [{"baseline off": 1, "compare fixed:2": 1}]
    (gain,) = panels["Measured speed-up"]
    assert len(gain) == 3 and 1 < gain["candidate low"] < gain["candidate estimate"] < gain["candidate high"]
    assert 2 < gain["candidate estimate"] < 3.5 and panels["Missed targets"][0][""] > 0
    assert [(one["metric"]["engine"], one["value"][1]) for one in seen.unknown] == [("0", "NaN")] * 3
    assert [list(values.values()) for values in seen.trouble] == [[1]] * 3


def test_the_job_variable_finds_both_servers(seen):
    assert DASHBOARD["templating"]["list"][1]["query"] == "label_values(specrl_controller_info, job)"
    assert {"serve", "vllm"} <= set(seen.jobs)


def test_no_alert_is_even_pending_while_all_is_well(seen):
    assert not seen.early_alerts


def test_each_fault_fires_its_own_alert_and_no_other(seen):
    others = {(name, "vllm") for name in IN_VLLM} | {("SpecrlEngineUnhealthy", "gone")}
    assert seen.fired.keys() == {(name, name) for name in FAULTS} | others
    for (_, job), alert in seen.fired.items():
        assert job in alert["annotations"]["summary"]


def test_alerts_that_wait_do_not_fire_in_the_first_seconds(seen):
    waiting = {"SpecrlFallback", "SpecrlControlProblems", "SpecrlBaselinesDiffer", "SpecrlEngineUnhealthy"}
    assert {name for name, _ in seen.unhurried} == FAULTS.keys() - waiting
