"""Reads a request's JSON body, within the limits."""

import asyncio
import json

from fastapi import Request
from starlette.requests import ClientDisconnect

from specrl.server import limits
from specrl.server.errors import ApiError


async def read_json(request: Request) -> object:
    try:
        return json.loads(await _read_bytes(request))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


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
