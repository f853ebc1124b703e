"""Sends a job's answer, and gives the job up if its client leaves."""

import asyncio
import json
from collections.abc import Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from specrl.server import limits
from specrl.server.errors import json_response
from specrl.server.jobs import Job
from specrl.server.replies import Json, Reply
from specrl.server.worker import Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class Delivery(Response):
    """Starlette's own responses notice a lost client only while streaming, and some only when they write."""

    def __init__(self, job: Job, reply: Reply, worker: Worker) -> None:
        super().__init__()
        self._job = job
        self._reply = reply
        self._worker = worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._stream(send) if self._job.stream else self._send_whole(scope, receive, send)
        sending, watching = asyncio.create_task(answer), asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        except OSError:
            pass  # the client left, or timed out reading; the connection is closed on return
        finally:
            sending.cancel()
            watching.cancel()
            self._worker.cancel(self._job)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        await job.changed.wait()
        response = (
            job.error.to_response() if job.error else json_response(self._reply.whole(job.take_pieces()))
        )
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        job, done = self._job, False
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not done:
            await job.changed.wait()
            job.changed.clear()
            done = job.done  # read before the pieces, so that none can arrive unseen
            body = _events(self._reply.chunks(job.take_pieces()))
            if done:
                body += _events([job.error.to_json()] if job.error else self._reply.closing_chunks())
                body += b"data: [DONE]\n\n"
            async with asyncio.timeout(limits.READER_SECONDS):
                await send({"type": "http.response.body", "body": body, "more_body": not done})


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
