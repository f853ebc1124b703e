"""Loopback servers for tests, in this process or in their own."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import httpx
import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from specrl.engine.policy.file import Policy
from specrl.engine.policy.version1 import FEATURES, DepthActions, DepthNetwork
from specrl.server.config import ServerConfig
from specrl.server.service import Service
from specrl.server.sockets import claim, url_of

SERVE = [sys.executable, "-m", "specrl", "serve"]
# The client marks the whole completions API as deprecated.
ALLOW_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def pinned_policy(priors, about, action, actions=None, **fields):
    """A policy that always takes one action."""
    actions = actions or DepthActions(depth_only=True)
    names = tuple(name for name in FEATURES if not name.endswith("_confidence"))
    bias = np.eye(sum(actions.sizes), dtype=np.float32)[action]
    layers = [(np.zeros((len(bias), len(names)), np.float32), bias)]
    return Policy(
        DepthNetwork(layers, names, actions),
        priors,
        actions.max_depth,
        not actions.depth_only,
        about=about,
        **fields,
    )


class Server:
    def __init__(self, url, api_key=None):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=api_key or "unused",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )

    def complete(self, prompt="Once upon", **given):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt, "temperature": 0} | given)

    def chat(self, content="Hello", **given):
        messages = [{"role": "user", "content": content}]
        defaults = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 16}
        return self.client.chat.completions.create(**defaults | given)

    def send_without_reading(self, **body):
        """A completion request on a bare socket."""
        address, content = urlsplit(self.url), json.dumps(body)
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.settimeout(60)
        connection.connect((address.hostname, address.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall((head + content).encode())
        return connection

    def samples(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == f"specrl_{name}"]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def depths(self):
        return {int(sample.labels["depth"]) for sample in self.samples("depth_total")}

    def close(self):
        self.client.close()
        self.http.close()


@contextlib.contextmanager
def serving(engine, controller, **settings):
    config = ServerConfig(**{"profile_seconds": 0.0} | settings)
    service = Service(engine, controller, config)
    with claim("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a slow reader soon fills it
        listener.listen()
        server = Server(url_of(listener), config.api_key)
        server.service, server.engine = service, engine
        thread = threading.Thread(target=service.run, args=[listener], daemon=True)
        thread.start()
        try:
            server.http.get("/health")
            yield server
        finally:
            server.close()
            service.shut_down()
            thread.join(60)
            assert not thread.is_alive()


@contextlib.contextmanager
def serving_in_a_process(log, *flags, api_key=""):
    with log.open("w") as file:
        process = subprocess.Popen(
            [*SERVE, "--port", "0", "--device", "cpu", *map(str, flags)],
            stdout=file,
            stderr=file,
            env=os.environ | {"OMP_NUM_THREADS": "1", "SPECRL_API_KEY": api_key},
        )

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"(http://\S+)/v1\n", log.read_text())

    try:
        with contextlib.closing(Server(wait_for(announced, 180)[1], api_key)) as server:
            server.process = process
            yield server
    finally:
        process.kill()
        process.wait()
