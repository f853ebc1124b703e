"""A `llama-server` program, started on loopback with the first job's settings and timed by its own clock."""

import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gguf_writer import converted
from protocol import Job, Result, Setup, serve

_START_SECONDS = 300


class LlamaServer:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.url = ""
        self.http = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def _start(self, job: Job) -> None:
        setup, cache = self.setup, Path(self.setup.cache)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = {
            "--model": converted(Path(setup.target), cache),
            "--host": "127.0.0.1",
            "--port": port,
            "--threads": setup.threads,
            "--n-gpu-layers": 0,
            "--parallel": setup.max_batch_size,
            "--ctx-size": setup.max_batch_size * setup.max_length,
        }
        if job.mode == "lookup":
            flags |= {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": 2}
            flags["--spec-ngram-simple-size-m"] = flags["--spec-draft-n-max"] = job.setting["depth"]
        elif job.mode == "draft":
            flags |= {"--spec-type": "draft-simple", "--model-draft": converted(Path(setup.draft), cache)}
            flags |= {
                "--spec-draft-n-max": job.setting["depth"],
                "--spec-draft-p-min": job.setting["confidence"],
            }
        # It shares this worker's process group, and ends with it.
        server = subprocess.Popen(
            [str(setup.llama_server), *(str(x) for flag in flags.items() for x in flag)]
        )
        self.url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            try:
                self.http.open(f"{self.url}/health", timeout=5).close()
                return
            except OSError:
                time.sleep(0.2)
        raise RuntimeError("llama-server did not start.")

    def _complete(self, job: Job, max_tokens: int) -> list[Any]:
        def ask(slot: int) -> Any:
            body = {"prompt": job.prompts[slot], "n_predict": max_tokens, "id_slot": slot, "temperature": 0}
            body |= {"ignore_eos": True, "cache_prompt": True, "return_tokens": True}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{self.url}/completion", json.dumps(body).encode(), headers)
            with self.http.open(request) as response:
                return json.load(response)

        with ThreadPoolExecutor(len(job.prompts)) as pool:
            return list(pool.map(ask, range(len(job.prompts))))

    def __call__(self, job: Job) -> Result:
        if not self.url:
            self._start(job)
        if job.max_tokens > 1:
            self._complete(job, 1)  # so that no slot's decoding waits for another's prefill
        answers, ended = self._complete(job, job.max_tokens), time.monotonic()
        seconds = max(answer["timings"]["predicted_ms"] for answer in answers) / 1e3
        timed = len(answers) * (job.max_tokens - 1)  # its clock starts at the first token
        return Result([answer["tokens"] for answer in answers], timed, [(ended - seconds, ended)])


if __name__ == "__main__":
    serve(LlamaServer)
