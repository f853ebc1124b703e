"""The engines that `peers.py` compares: finding them, and running each in a process of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from workers.protocol import Job, Result, Setup


@dataclass(frozen=True)
class Peer:
    script: str
    modules: tuple[str, ...]  # what its Python must have
    python_option: str | None = None  # the option that names that Python; None for this one
    speculates_in_batches: bool = True
    stops_on_confidence: bool = True
    fixed_at_start: bool = False  # other speculation settings need a restart


SPECRL = Peer("specrl_worker.py", ())
PEERS = {
    "llama.cpp": Peer("llama_worker.py", ("llama_cpp", "gguf"), "llama_python"),
    "llama-server": Peer("llama_server_worker.py", ("gguf",), "llama_python", fixed_at_start=True),
    "transformers": Peer("transformers_worker.py", ("transformers",), speculates_in_batches=False),
    "vllm": Peer("vllm_worker.py", ("vllm",), "vllm_python", stops_on_confidence=False, fixed_at_start=True),
}


class WorkerError(RuntimeError):
    """The message is the end of the worker's log."""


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


class Worker:
    """Suspended between runs, with all its children, so that an idle engine takes no processor time."""

    def __init__(self, peer: Peer, python: str, setup: Setup) -> None:
        self.peer = peer
        self._command = [
            python,
            str(Path(__file__).parent / "workers" / peer.script),
            json.dumps(asdict(setup)),
        ]
        self._environment = os.environ | {"OMP_NUM_THREADS": str(setup.threads), "HF_HUB_OFFLINE": "1"}
        self._process: subprocess.Popen[str] | None = None
        self._started_for: tuple[str, dict[str, Any]] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)

    def run(self, job: Job) -> Result:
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
            self._started_for = job.mode, job.setting
            self._ask(Job(job.mode, job.setting, [job.prompts[0][:4]], 4))  # warm-up
        return self._ask(job)

    def _ask(self, job: Job) -> Result:
        assert self._process and self._process.stdin and self._process.stdout
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            self.close()
            self._log.seek(0)
            raise WorkerError("\n".join(self._log.read().decode(errors="replace").splitlines()[-12:]))
        self._signal(signal.SIGSTOP)
        return Result(**json.loads(reply))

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
            self._process = None
