"""Answers a request for vectors or for a ranking."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

import trio
from starlette.requests import Request
from starlette.responses import Response

from lahar.models.embedding.recipe import Task
from lahar.protocol.errors import LaharError
from lahar.server.apis.embeddings import Texts
from lahar.server.batcher import Batcher
from lahar.server.engine import Engine
from lahar.server.handling import Handling
from lahar.server.intake import Handler


async def answer_texts(
    handling: Handling,
    batchers: Mapping[Engine, Batcher],
    task: Task,
    prepare: Handler[Texts],
    request: Request,
) -> Response:
    async with AsyncExitStack() as lease:
        asked, engine, _ = await handling.handle(request.scope["body"], prepare, lease, task)
    with handling.queue.admitted(1, asked.tokens):
        try:
            rows = await batchers[engine].results(asked.texts)
        except LaharError as error:
            raise await handling.explained(error, engine) from None
    pieces = []
    for piece in asked.reply(rows):
        pieces.append(piece)
        await trio.lowlevel.checkpoint()
    return Response("".join(pieces), media_type="application/json")
