"""Simulated servers on a control folder."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace

from benchmarks.simulated_server import SimulatedServer
from specrl.engine.control.fleet import Fleet
from specrl.engine.control.state import Choice, Trial
from tests.synthetic import machine_and_requests


def server_on(folder, load=2, own="off", machine=lambda machine: machine, **settings):
    """A plain step takes 0.1 s, and drafts are free up to 8 tokens in a pass."""
    folder.mkdir(exist_ok=True)
    usual, texts = machine_and_requests()
    return SimulatedServer(machine(usual), settings.pop("texts", texts), folder, load, own, **settings)


def start_trial(folder, server, mode, name, **settings):
    fleet = Fleet(folder, server.clock)
    return fleet, fleet.change(lambda state: replace(state, trial=Trial(mode, Choice(name), **settings)))


@contextmanager
def in_the_background(folder, count=1, **settings):
    """On the real clock, for the command line to meet."""
    servers = [server_on(folder, seed=seed, clock=time.time, **settings) for seed in range(count)]
    is_over = threading.Event()

    def serve():
        while not is_over.wait(0.005):
            for server in servers:
                server.serve(5)

    (thread := threading.Thread(target=serve)).start()
    try:
        yield servers
    finally:
        is_over.set()
        thread.join()
