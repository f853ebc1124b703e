"""Random requests under random plans, which must give plain decoding's text."""

import math

import numpy as np

from specrl.engine.core.plan import Plan
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.policy.rules import OFF
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import Scripted, all_pages_are_free, run


def texts(engine, requests, controller=OFF):
    return [(o.token_ids, o.text, o.finish_reason) for o in run(engine, requests, controller)[0]]


def check_random_traffic(engine, cramped, seed):
    """`cramped` gets the traffic, and `engine` decodes it plainly. Returns the records of the first."""
    rng = np.random.default_rng(seed)
    stems = rng.integers(4, size=(2, 70)).tolist()  # shared, so that cached prefixes are hit and evicted
    requests = [
        Request(
            stems[rng.integers(2)][: rng.integers(1, 70)],
            SamplingParams(
                int(rng.integers(1, 50)),
                temperature=rng.choice([0, 1.0]),
                seed=index,
                stop=("a", "Zq") if rng.random() < 0.3 else (),
                frequency_penalty=rng.choice([0, 0, 0, 0.5]),
                top_p=rng.choice([1, 0.9]),
            ),
            slo_ttft=rng.choice([math.inf, 1e-9, 0.01, 100]),  # none, hopeless, tight and loose
        )
        for index in range(rng.integers(1, 9))
    ]

    def any_plan(seen):
        size = len(seen)
        worths = rng.uniform(0, 3, size) if rng.random() < 0.3 else None
        return Plan(
            rng.integers(9, size=size),
            rng.choice([MAIN, MAIN, LOOKUP], size),
            rng.choice([0, 0.2], size),
            worths,
            prefill_budget=rng.choice([None, 0, 1, 7, 500]),
            max_rounds=rng.choice([None, None, 0, 2]),
        )

    upcoming, received, aborted, records = requests[::-1], {}, set(), []
    while upcoming or cramped.num_requests:
        while upcoming and rng.random() < 0.6:
            received[cramped.submit(upcoming.pop())] = []
        if received and rng.random() < 0.04:
            aborted.add(victim := int(rng.choice(list(received))))
            cramped.abort(victim)
        records.append(cramped.advance(Scripted(any_plan)))
        assert aborted.isdisjoint(records[-1].observation.ids.tolist())
    for record in records[::-1]:  # text does not depend on when it is asked for
        for output in record.outputs:
            received[output.id].insert(0, output)

    assert all_pages_are_free(cramped)
    for (request_id, parts), (tokens, text, _) in zip(received.items(), texts(engine, requests), strict=True):
        got = [token for part in parts for token in part.token_ids]
        if request_id in aborted:
            assert got == tokens[: len(got)]
        else:
            assert (got, "".join(part.text for part in parts)) == (tokens, text)
    return records
