"""`specrl plan`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from specrl.cli.file_flags import Sheet, column_flags
from specrl.cli.options import AsJson, with_flags
from specrl.cli.progress import show_progress
from specrl.engine.errors import InputError
from specrl.engine.files import unused_path, write_atomically

logger = logging.getLogger(__name__)


@with_flags(columns=column_flags)
def plan(
    columns: dict[str, Any],
    model: Annotated[
        str,
        Option(help="A size, a config.json, its folder or a hub name. It may end in @fp8, @4bit or @kv8."),
    ],
    gpus: Annotated[str, Option(help="The kinds of GPU to consider, such as h100,h200.")] = "h100,h200",
    rate: Annotated[
        float | None, Option(help="Requests a second, over all replicas. Default: a trace's own.")
    ] = None,
    users: Annotated[
        int | None, Option(help="Users who each wait for an answer, in place of --rate.")
    ] = None,
    think_time: Annotated[
        float | None, Option(help="Seconds from an answer to that user's next request. Default: 0.")
    ] = None,
    arrivals: Annotated[str | None, Option(help="poisson (default), bursty, or a trace file.")] = None,
    lengths: Annotated[
        str | None,
        Option(metavar="IN:OUT", help="Tokens of every prompt and answer. Default: a trace's, or 1024:256."),
    ] = None,
    slo_ttft: Annotated[float | None, Option(help="Seconds to the first token.")] = None,
    slo_tpot: Annotated[float | None, Option(help="Seconds for each later token.")] = None,
    attainment: Annotated[
        float | None, Option(help="The share of requests that must meet them. Default: 0.9.")
    ] = None,
    price: Annotated[
        str | None, Option(help="Dollars for a GPU-hour: 2.5, or for each as in h100=2.5,h200=3.5.")
    ] = None,
    drafters: Annotated[
        str | None,
        Option(
            help="Some of none, ngram, eagle3, dflash and mtp. Default: ngram, eagle3, and mtp if it has one."
        ),
    ] = None,
    acceptance: Annotated[
        float | None,
        Option(
            help="The probability that a head's token is accepted. Default: as in the bundled recordings."
        ),
    ] = None,
    tensor_parallel: Annotated[str | None, Option(help="The GPUs of a replica. Default: 1,2,4,8.")] = None,
    engine: Annotated[str | None, Option(help="Whose overheads: vllm (default), sglang or trtllm.")] = None,
    sheet: Sheet = None,
    html: Annotated[
        Path | None, Option(help="Where to write the page. Default: plan.html, with a number if that exists.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find how many GPUs a load needs, and the vLLM command to serve it. No model is loaded.

    Example: specrl plan --model 70b@fp8 --gpus h100,h200 --rate 20 --slo-ttft 1 --slo-tpot 0.04 --price 2.5
    """
    from specrl.planning import search
    from specrl.planning.question import read_question
    from specrl.reports.plan import plan_page, print_plan

    if html and html.is_dir():
        raise InputError(f"{html} is a folder. Name a file to write.")
    question = read_question(
        model,
        gpus,
        rate=rate,
        users=users,
        think_time=think_time,
        arrivals=arrivals,
        lengths=lengths,
        slo_ttft=slo_ttft,
        slo_tpot=slo_tpot,
        attainment=attainment,
        price=price,
        drafters=drafters,
        tensor_parallel=tensor_parallel,
        acceptance=acceptance,
        engine=engine,
        sheet=sheet,
        **columns,
    )
    with show_progress() as status:
        answer = search.plan(question, status)
    if as_json:
        print(json.dumps(answer.to_json()))
    else:
        print_plan(answer)
    if as_json and not answer.rows:
        logger.warning("%s", answer.verdict)
    html = html or unused_path(Path("plan.html"))
    write_atomically(html, plan_page(answer))
    logger.info("Wrote %s.", html)
