"""Real servers on loopback, each in its own process, and clients that keep them busy."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

START_SECONDS = 600
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def started(words, log, **variables):
    """`words` lack the host and the port. Yields a function that waits for the server and gives its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words, environment = (
        [*map(str, words), "--host", "127.0.0.1", "--port", str(port)],
        os.environ | variables,
    )
    with log.open("w") as file:
        server = subprocess.Popen(words, stdout=file, stderr=file, env=environment, start_new_session=True)

    def url():
        deadline = time.monotonic() + START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), _opener.open(f"http://127.0.0.1:{port}/health", timeout=5):
                return f"http://127.0.0.1:{port}"
            time.sleep(0.5)
        raise RuntimeError(f"The server did not start:\n{log.read_text()[-4000:]}")

    try:
        yield url
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def page(url):
    with _opener.open(url, timeout=60) as reply:
        return reply.read().decode()


def answer(url, prompt, max_tokens):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}
    body["cache_salt"] = uuid.uuid4().hex  # a prompt that comes again is read again, as a new one would be
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    return json.loads(page(request))["choices"][0]["message"]["content"]


@contextmanager
def under_load(urls, prompts, max_tokens, concurrency):
    """Yields each prompt's set of answers, which fills as they come. A failed request raises at the end."""
    answers, is_over = {prompt: set() for prompt in prompts}, threading.Event()

    def keep_asking(url, index):
        while not is_over.is_set():
            prompt = prompts[index % len(prompts)]
            answers[prompt].add(answer(url, prompt, max_tokens))
            index += concurrency

    with ThreadPoolExecutor(len(urls) * concurrency) as pool:
        clients = [pool.submit(keep_asking, url, index) for url in urls for index in range(concurrency)]
        try:
            yield answers
        finally:
            is_over.set()
        for client in clients:
            client.result()
