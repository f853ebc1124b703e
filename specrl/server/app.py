"""The HTTP routes."""

import asyncio
import functools
import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from specrl.server.body import read_json
from specrl.server.clients import require_key, salt_of
from specrl.server.config import ServerConfig
from specrl.server.delivery import Delivery
from specrl.server.encoding import prompts_of, to_requests
from specrl.server.errors import ApiError, json_response
from specrl.server.jobs import Job
from specrl.server.metrics import Metrics
from specrl.server.parameters import ChatCall, CompletionCall
from specrl.server.replies import ChatReply, CompletionReply, Reply
from specrl.server.spelling import spell
from specrl.server.tool_formats import ToolFormat
from specrl.server.worker import Worker

logger = logging.getLogger(__name__)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except Exception as error:  # its message could quote the prompt, so only its place is logged
        place = "".join(traceback.format_tb(error.__traceback__))
        logger.error("Reading a request raised %s:\n%s", type(error).__name__, place)
        raise ApiError(500, "The server could not read this request. Its log says where.") from None


def build_app(worker: Worker, metrics: Metrics, config: ServerConfig) -> FastAPI:
    app = FastAPI(openapi_url=None)
    engine, api_keys = worker.engine, config.api_keys
    model = str(engine.describe()["target"])
    spelling = functools.cache(functools.partial(spell, engine.tokenizer))
    form = ToolFormat(engine.tokenizer)
    card: dict[str, Any] = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "specrl",
        "max_model_len": engine.max_model_len,
    }

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        metrics.refused.labels(error.status).inc()
        logger.warning("Refused a request with %d: %a", error.status, str(error).partition(":")[0])
        if request.url.path == "/metrics":  # a scraper reads Prometheus's format, and not OpenAI's JSON
            return error.to_comment()
        return error.to_response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. This server answers POST /v1/completions and POST /v1/chat/completions."
        response = await refuse(request, ApiError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    def prepare(call: ChatCall | CompletionCall, arrival: float, salt: str) -> Reply:
        requests = to_requests(call, engine, form, config, arrival, salt)
        if isinstance(call, CompletionCall):
            return CompletionReply(call, requests, model, spelling)
        return ChatReply(call, requests, model, spelling, [form.parser(call, r.prompt_ids) for r in requests])

    async def answer(request: Request, kind: type[ChatCall | CompletionCall]) -> Response:
        api_key = require_key(request, api_keys)
        with _reading():
            call = kind.read(await read_json(request))
            reply = await asyncio.to_thread(prepare, call, engine.now(), salt_of(api_key, call))
        job = Job(reply.requests, stream=call.stream)
        worker.submit(job)
        return Delivery(job, reply, worker)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        """It takes the body of either API, and gives the prompt that the model would read."""
        require_key(request, api_keys)
        with _reading():
            body = await read_json(request)
            call = (ChatCall if isinstance(body, dict) and "messages" in body else CompletionCall).read(body)
            prompts = await asyncio.to_thread(prompts_of, call, engine, form)
        if len(prompts) != 1:
            raise ApiError(400, "/tokenize takes one prompt. Send each by itself.", "prompt")
        return json_response(
            {"count": len(prompts[0]), "max_model_len": engine.max_model_len, "tokens": prompts[0]}
        )

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionCall)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatCall)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        require_key(request, api_keys)
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(request: Request, name: str) -> Response:
        require_key(request, api_keys)
        if name != model:
            raise ApiError(404, f"The only model here is {model}.", "model", "model_not_found")
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        status = worker.status
        report = {"status": status, "fallback": worker.controller.switchback.fallback}
        return json_response(report, 200 if status == "ok" else 503)

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        require_key(request, api_keys)
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app
