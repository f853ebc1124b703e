"""Reads a request's JSON body, within the limits."""

import asyncio
import json
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from specrl.server import limits
from specrl.server.errors import ApiError


async def read_json(request: Request) -> dict[str, Any]:
    too_deep = ApiError(400, f"The body nests deeper than {limits.MAX_NESTING} levels.")
    try:
        body = json.loads(await _read_bytes(request))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    level: list[Any] = [body]
    for _ in range(limits.MAX_NESTING):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return body
    raise too_deep


async def _read_bytes(request: Request) -> bytearray:
    too_large = ApiError(413, f"The body is larger than {limits.MAX_BODY_BYTES // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError(415, "Compressed bodies are not supported. Send plain JSON.")
    content = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > limits.MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {limits.BODY_SECONDS:.0f} seconds.") from None
    return content
