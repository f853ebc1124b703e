import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported

from tests.tiny import blurred, build_model, save_model

torch.set_num_threads(1)  # tiny models gain nothing from more, and a busy machine makes them crawl


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    return save_model(build_model(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    return save_model(blurred(build_model()), tmp_path_factory.mktemp("draft"))
