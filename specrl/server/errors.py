"""Errors in the shape that OpenAI's clients expect."""

import json
from typing import Any

from fastapi import Response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An HTTP error. Text after a colon in the message may quote the request, so it is never logged."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def to_json(self) -> dict[str, Any]:
        client_fault = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else client_fault
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def to_response(self) -> Response:
        return json_response(self.to_json(), self.status)

    def to_comment(self) -> Response:
        return Response(f"# {self}\n", self.status, _HEADERS.get(self.status), "text/plain")


def json_response(content: Any, status: int = 200) -> Response:
    """An ASCII JSON response: a client's string may hold a lone surrogate, which UTF-8 cannot encode."""
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")
