"""Sends a job's answer, and cancels the job if its client disconnects."""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive, Scope, Send

from specrl.server.errors import json_response
from specrl.server.jobs import Job
from specrl.server.replies import Reply
from specrl.server.worker import Worker

_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # or nginx holds chunks back


class Delivery(Response):
    """A response that always notices a disconnect. Starlette's do so only while streaming, or on a write."""

    def __init__(self, job: Job, reply: Reply, worker: Worker) -> None:
        super().__init__()
        self._job = job
        self._reply = reply
        self._worker = worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        watching = asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        except OSError:
            pass  # the client left
        finally:
            sending.cancel()
            watching.cancel()
            self._worker.cancel(self._job)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        if job.stream:
            return await EventSourceResponse(self._events(), headers=_STREAM_HEADERS).stream_response(send)
        await job.changed.wait()
        whole = job.error.to_response() if job.error else json_response(self._reply.whole(job.take_pieces()))
        await whole(scope, receive, send)

    async def _events(self) -> AsyncIterator[bytes]:
        job, done = self._job, False
        while not done:
            await job.changed.wait()
            job.changed.clear()
            done = job.done  # read before the pieces, so that none can arrive unseen
            chunks = self._reply.chunks(job.take_pieces())
            if done:
                chunks += [job.error.to_json()] if job.error else self._reply.closing_chunks()
            yield b"".join(format_sse_event(data_str=json.dumps(chunk)) for chunk in chunks)
        yield format_sse_event(data_str="[DONE]")


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
