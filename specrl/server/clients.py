"""Who a request comes from: its API key, and the salt that keeps its text from other clients."""

import hashlib
import hmac
import json
from collections.abc import Sequence

from fastapi import Request

from specrl.server.errors import ApiError
from specrl.server.parameters import Call


def require_key(request: Request, api_keys: Sequence[str]) -> str:
    """Returns the request's key, or "" on a server that has none."""
    if not api_keys:
        return ""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time of a comparison says nothing of a key's.
    digest = hashlib.sha256(given.strip().encode("latin-1")).digest()
    matches = [
        key
        for key in api_keys
        if hmac.compare_digest(digest, hashlib.sha256(key.encode(errors="surrogateescape")).digest())
    ]
    if not matches or scheme.lower() != "bearer":
        raise ApiError(401, "Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")
    return matches[0]


def salt_of(api_key: str, call: Call) -> str:
    """The client's prefix cache salt. JSON keeps its parts apart, so that one cannot imitate another."""
    parts = [api_key, call.cache_salt, call.user, call.safety_identifier, call.prompt_cache_key]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
