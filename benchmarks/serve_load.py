"""A load test of `specrl serve`: many clients on tiny models, checked for errors, wrong text and leaks.

It starts its own server on loopback, prints one JSON object, and exits with 1 if a check fails.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from specrl.api import LLM, complete
from specrl.engine.models.checkpoints import byte_tokenizer
from specrl.engine.requests import Request, SamplingParams

Json = dict[str, Any]
SERVE = [sys.executable, "-m", "specrl", "serve"]
API_KEY = secrets.token_hex()
START_SECONDS = 600
FLAT_MEMORY_MIB = 10  # growth after the first quarter of the requests
TOPICS = ("rivers", "compilers", "bread", "chess", "volcanoes", "sleep", "bridges", "inflation")


@contextlib.contextmanager
def server(*flags: str) -> Iterator[tuple[int, psutil.Process]]:
    """Runs `specrl serve` with these flags, and yields its port and process."""
    with tempfile.NamedTemporaryFile("w") as file:
        log = Path(file.name)
        environment = os.environ | {"SPECRL_API_KEY": API_KEY}
        process = subprocess.Popen([*SERVE, "--port", "0", *flags], stderr=file, env=environment)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (found := re.search(r":(\d+)/v1\n", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit("The server did not start.")
                time.sleep(0.2)
            yield int(found[1]), psutil.Process(process.pid)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(log.read_text(), end="", file=sys.stderr)


@contextlib.asynccontextmanager
async def request(port: int, path: str, body: Json | None = None) -> AsyncIterator[asyncio.StreamReader]:
    """Bare HTTP, since a full client would take cores from the engine that it measures."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
    content = json.dumps(body) if body else ""
    head = [
        f"{'POST' if body else 'GET'} {path} HTTP/1.1",
        "Host: localhost",
        "Connection: close",
        f"Authorization: Bearer {API_KEY}",
        f"Content-Length: {len(content)}",
    ]
    writer.write("\r\n".join([*head, "", content]).encode())
    try:
        yield reader
    finally:
        writer.close()


async def ask(port: int, body: Json, *, leave: bool = False) -> tuple[int | None, str]:
    """The status and the text. With `leave`, it disconnects after the first chunk, or before the answer."""
    async with request(port, "/v1/completions", body) as reader:
        if leave and not body["stream"]:
            await asyncio.sleep(0.05)
            return None, ""
        status, text = int((await reader.readuntil(b"\r\n\r\n")).split()[1]), ""
        if status != 200:
            return status, ""
        if not body["stream"]:
            return status, json.loads(await reader.read())["choices"][0]["text"]
        async for line in reader:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line[6:])):
                    return 500, text
                text += event["choices"][0]["text"]
                if leave:
                    break
        return status, text


async def read_metrics(port: int) -> dict[str, float]:
    async with request(port, "/metrics") as reader:
        lines = (await reader.read()).decode().splitlines()
    return {
        name: float(value) for name, value in (line.split() for line in lines if line.startswith("specrl_"))
    }


def save_tiny_pair(folder: Path) -> tuple[str, str]:
    """A random target, and a copy with noisy weights that agrees with it on most tokens."""
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.15,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name in ("target", "draft"):
        model.save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
    return str(folder / "target"), str(folder / "draft")


def load(arguments: argparse.Namespace) -> Json:
    rng = random.Random(0)
    cases = [
        (
            f"{number} " + " ".join(rng.choices(TOPICS, k=rng.randint(1, 12))),
            {"max_tokens": rng.randint(24, 64), "temperature": rng.choice([0, 0.8]), "seed": number},
        )
        for number in range(arguments.requests)
    ]
    with tempfile.TemporaryDirectory() as folder:
        target, draft = save_tiny_pair(Path(folder))
        plain = LLM("off", target=target, draft="ngram", device="cpu", max_model_len=256)
        encode = plain.engine.tokenizer.encode
        requests = [Request(encode(prompt), SamplingParams(**settings)) for prompt, settings in cases]
        wanted = [result.text for result in complete(plain.engine, plain.controller, requests)]
        flags = ["--target", target, "--draft", draft, "--device", "cpu", "--max-model-len", "256"]
        with server(*flags, "--controller", "fixed:3") as (port, process):
            bodies = [
                {"prompt": prompt, "stream": rng.random() < 0.7} | settings for prompt, settings in cases
            ]
            clients = run_clients(port, process, bodies, wanted, arguments.clients)
            return asyncio.run(asyncio.wait_for(clients, arguments.seconds))


async def run_clients(
    port: int, process: psutil.Process, bodies: list[Json], wanted: list[str], clients: int
) -> Json:
    counts = Counter(dict.fromkeys(("finished", "left", "4xx", "5xx", "broken", "wrong_text"), 0))
    memory: dict[int, float] = {}
    upcoming = iter(enumerate(bodies))

    async def client() -> None:
        for number, body in upcoming:
            leave = number % 10 == 9
            try:
                status, text = await ask(port, body, leave=leave)
            except (OSError, EOFError):
                counts["broken"] += 1
                continue
            if status and status != 200:
                counts[f"{status // 100}xx"] += 1
                continue
            counts["left" if leave else "finished"] += 1
            counts["wrong_text"] += not (wanted[number].startswith(text) if leave else text == wanted[number])
            if (answered := counts["left"] + counts["finished"]) % max(1, len(bodies) // 20) == 0:
                memory[answered] = round(process.memory_info().rss / 2**20, 1)

    await asyncio.gather(*(client() for _ in range(clients)))
    await asyncio.sleep(1)  # for the last departures to be noticed
    metrics = await read_metrics(port)
    warm = [size for answered, size in memory.items() if answered >= len(bodies) / 4] or [0.0]
    growth = round(max(warm) - warm[0], 1)
    remaining = metrics["specrl_running_sequences"] + metrics["specrl_queue_length"]
    faults = sum(counts[kind] for kind in ("4xx", "5xx", "broken", "wrong_text"))
    return {
        "requests": len(bodies),
        "clients": clients,
        **counts,
        "aborted_by_server": metrics.get('specrl_sequences_total{reason="abort"}', 0),
        "sequences_remaining": remaining,
        "draft_tokens": sum(value for name, value in metrics.items() if "_draft_tokens_" in name),
        "memory_mib_by_requests": memory,
        "memory_growth_mib": growth,
        "passed": not faults and not remaining and growth <= FLAT_MEMORY_MIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=900, help="give up after this long")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    result = load(arguments)
    print(json.dumps(result, indent=2))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()
