"""Short ways to ask an engine for answers."""

from specrl.engine.core.settings import Setting
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import run

PROMPT = [10, 20, 30, 40, 50]
GREEDY = SamplingParams(24)


def depth(tokens):
    return Rule({1: Setting(tokens)})


def one(engine, params=GREEDY, controller=OFF, prompt=PROMPT):
    return run(engine, [Request(prompt, params)], controller)[0][0]._replace(id=0)


def tokens_of(engine, requests, controller=OFF):
    return [output.token_ids for output in run(engine, requests, controller)[0]]
