"""The engines that `peers.py` compares: finding them, and running them in turns, each in its own process."""

import contextlib
import json
import math
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workers.protocol import Job, Result, Setup, Span, Tokens

MODES = ("plain", "lookup", "draft")  # of a peer's speculation
TURN_SECONDS = 1.0
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "CI": "true"}  # in CI, OpenVINO's tools send no usage statistics


@dataclass(frozen=True)
class Peer:
    script: str
    modules: tuple[str, ...]  # what its Python must have
    python_option: str | None = None  # the option that names that Python; None for this one
    speculates_in_batches: bool = True
    stops_on_confidence: bool = True
    fixed_at_start: bool = False  # other speculation settings need a restart
    quantizes: bool = False  # and can give its perplexity


SPECRL = Peer("specrl_worker.py", ())
PEERS = {
    "llama.cpp": Peer("llama_worker.py", ("llama_cpp", "gguf"), "llama_python", quantizes=True),
    "llama-server": Peer("llama_server_worker.py", ("gguf",), "llama_python", fixed_at_start=True),
    "openvino": Peer("openvino_worker.py", ("openvino_genai", "optimum"), "openvino_python", quantizes=True),
    "transformers": Peer("transformers_worker.py", ("transformers",), speculates_in_batches=False),
    "vllm": Peer("vllm_worker.py", ("vllm",), "vllm_python", stops_on_confidence=False, fixed_at_start=True),
}


class WorkerError(RuntimeError):
    """A worker died or gave unusable answers. The message says which, or is the end of its log."""


def why_missing(name: str, python: str, setup: Setup) -> str | None:
    peer = PEERS[name]
    if name == "llama-server" and not shutil.which(setup.llama_server or ""):
        return "name the program with --llama-server or LLAMA_SERVER"
    check = f"import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, {peer.modules})))"
    if shutil.which(python) and not subprocess.run([python, "-P", "-c", check]).returncode:
        return None
    option = peer.python_option or ""
    modules, flag = " and ".join(peer.modules), option.replace("_", "-")
    return f"name a Python that has {modules} with --{flag} or {option.upper()}"


class Run(NamedTuple):
    outputs: list[Tokens]
    tokens: int
    seconds: float  # of its own turns
    surprise: float = 0.0

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Worker:
    """An engine's process. Between turns it is suspended with its children, so it takes no processor time."""

    def __init__(self, peer: Peer, python: str, setup: Setup, **environment: str) -> None:
        self.peer = peer
        self._command = [
            python,
            str(Path(__file__).parent / "workers" / peer.script),
            json.dumps(asdict(setup)),
        ]
        self._environment = os.environ | ENVIRONMENT | {"OMP_NUM_THREADS": str(setup.threads)} | environment
        self._process: subprocess.Popen[str] | None = None
        self._started_for: tuple[str, dict[str, Any]] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)

    def begin(self, job: Job) -> None:
        if self.peer.fixed_at_start and self._started_for != (job.mode, job.setting):
            self.close()
        if self._process is None:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment,
                text=True,
                process_group=0,
            )
        if self._started_for != (job.mode, job.setting):
            self._send(Job(job.mode, job.setting, [job.prompts[0][:4]], 4))  # warm-up
            self.turn(None)
            self._started_for = job.mode, job.setting
        self._send(job)

    def score(self, job: Job) -> float:
        self.begin(job)
        run = self.turn(None)
        assert run
        return math.exp(run.surprise / sum(len(prompt) - 1 for prompt in job.prompts))

    def _send(self, job: Job) -> None:
        """A job fits the pipe's buffer, so a suspended worker need not read it yet."""
        assert self._process and self._process.stdin
        self._turns: list[Span] = []
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)

    def turn(self, seconds: float | None) -> Run | None:
        """Resumes the process for `seconds`, or without a limit. Returns the run if its job has finished."""
        assert self._process and self._process.stdout
        started = time.monotonic()
        self._signal(signal.SIGCONT)
        is_done = select.select([self._process.stdout], [], [], seconds)[0]
        reply = self._process.stdout.readline() if is_done else None
        self._signal(signal.SIGSTOP)
        self._turns.append((started, time.monotonic()))
        if reply is None:
            return None
        if not reply:
            self.close()
            self._log.seek(0)
            raise WorkerError("\n".join(self._log.read().decode(errors="replace").splitlines()[-12:]))
        result = Result(**json.loads(reply))
        overlaps = (min(a[1], b[1]) - max(a[0], b[0]) for a in result.spans for b in self._turns)
        return Run(
            result.outputs, result.timed_tokens, sum(max(0, overlap) for overlap in overlaps), result.surprise
        )

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def close(self) -> None:
        if self._process:
            self._signal(signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=3)  # the end of its input tells it to leave
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._process = self._started_for = None


def run_in_turns(entries: Sequence[tuple[Worker, Job]], rates: Sequence[float] = ()) -> list[Run]:
    """Runs each worker's job. One with a lower rate gets longer turns, so that all end together."""
    rates = rates or [1.0] * len(entries)
    runs: dict[int, Run] = {}
    for worker, job in entries:
        worker.begin(job)
    while len(runs) < len(entries):
        for index, (worker, _) in enumerate(entries):
            if index not in runs and (run := worker.turn(TURN_SECONDS * min(rates) / rates[index])):
                runs[index] = run
    return [runs[index] for index in range(len(entries))]
