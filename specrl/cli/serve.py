"""`specrl serve`."""

import logging
import math
import os
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from specrl.api import LLM
from specrl.cli.options import ControllerName, engine_flags, with_flags
from specrl.engine.config import SUFFIX
from specrl.engine.errors import InputError
from specrl.engine.functions import names_function
from specrl.engine.policy.names import is_rule
from specrl.server.config import API_KEY_VARIABLE, ServerConfig
from specrl.server.sockets import claim, is_loopback

logger = logging.getLogger(__name__)


def _check_sharing(about: dict[str, Any], is_asked_for: bool) -> None:
    is_suffix = about.get("draft_method") == SUFFIX
    if is_asked_for and not is_suffix:
        raise InputError("--share-suffix is for --draft suffix. Leave it out.")
    if is_suffix and not is_asked_for:
        logger.warning("Without --share-suffix, suffix drafts from each request's own text only.")


@with_flags(settings=engine_flags)
def serve(
    settings: dict[str, Any],
    controller: ControllerName = "off",
    host: Annotated[
        str, typer.Option(help=f"To go beyond loopback, set {API_KEY_VARIABLE} too.")
    ] = "127.0.0.1",
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Go beyond loopback with no key, since a proxy guards the port.")
    ] = False,
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    record: Annotated[
        Path | None, typer.Option(help="Save what training needs from the traffic (no text) in this folder.")
    ] = None,
    control: Annotated[
        Path | None,
        typer.Option(
            envvar="SPECRL_CONTROL",
            help="The folder for `specrl rollout` and `train --attach`.",
        ),
    ] = None,
    slo_ttft: Annotated[
        float | None, typer.Option(help="Seconds to the first token, for requests that name no target.")
    ] = None,
    slo_tpot: Annotated[
        float | None, typer.Option(help="Seconds for each later token, for requests that name no target.")
    ] = None,
    share_suffix: Annotated[
        bool,
        typer.Option("--share-suffix", help="Let --draft suffix learn from each client's earlier answers."),
    ] = False,
    max_queue: Annotated[
        int, typer.Option(help="Sequences that may wait beyond a full batch.")
    ] = ServerConfig.max_queue,
    drain_seconds: Annotated[
        float, typer.Option(help="How long requests may go on after SIGTERM.")
    ] = ServerConfig.drain_seconds,
) -> None:
    """Serve an OpenAI-compatible API, with a policy or a rule choosing the draft depths.

    Example: specrl serve --controller auto --port 8000
    """
    from specrl.engine.recording.archive import require_writable
    from specrl.server.service import Service

    config = ServerConfig(
        api_key=os.environ.get(API_KEY_VARIABLE, "").strip() or None,
        policy_path=None if is_rule(controller) or names_function(controller) else Path(controller),
        controller_name=controller,
        control=control,
        record=record,
        slo_ttft=math.inf if slo_ttft is None else slo_ttft,
        slo_tpot=math.inf if slo_tpot is None else slo_tpot,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
    )
    if no_auth and config.api_keys:
        raise InputError(f"--no-auth is given, but {API_KEY_VARIABLE} is set. Leave out one of them.")
    if share_suffix and settings.get("engine") == "vllm":
        raise InputError(
            "vLLM's suffix table cannot keep clients apart. "
            "Leave out --share-suffix, or use --engine builtin."
        )
    with claim(host, port) as listener:
        if record:
            require_writable(record)
        if not (config.api_keys or no_auth or is_loopback(listener)):
            raise InputError(
                f"With no API key, anyone who reaches {host} could use the server. "
                f"Set {API_KEY_VARIABLE}, or add --no-auth if a proxy guards it."
            )
        if hasattr(signal, "SIGHUP"):  # an early reload must not kill a server that is still loading
            signal.signal(signal.SIGHUP, lambda *_: None)
        llm = LLM(controller, **settings, share_suffix=share_suffix)
        _check_sharing(llm.engine.describe(), share_suffix)
        service = Service(llm.engine, llm.controller, config, is_profiled=llm.is_profiled)
        service.install_signal_handlers()
        service.exit_if_stalled()
        service.run(listener)
    if service.worker.has_failed:
        raise typer.Exit(1)
    logger.info("Shut down.")
