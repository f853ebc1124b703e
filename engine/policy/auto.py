"""`auto`: the network that ships with specrl. `python -m specrl.agents.pretrain` makes its file."""

from functools import cache
from pathlib import Path
from typing import Any

from specrl.engine.policy.network import Network
from specrl.engine.storage import open_arrays, save_arrays

SHIPPED = Path(__file__).with_name("auto.safetensors")
FORMAT_VERSION = 1


def save_network(path: Path, network: Network, training: dict[str, Any]) -> None:
    """Unlike a policy, it has no profile: it reads the costs of whatever engine runs it."""
    save_arrays(path, "network", FORMAT_VERSION, network.to_json() | {"training": training}, network.weights)


def load_network(path: Path) -> Network:
    with open_arrays(path, "network", FORMAT_VERSION) as (header, weights):
        return Network.from_json(header, weights)


@cache
def auto() -> Network:
    return load_network(SHIPPED)
