"""The routes of the API."""

import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lahar.protocol.logs import Logger
from lahar.server.completions import Completions
from lahar.server.engine import Engine
from lahar.server.errors import ApiError, unavailable
from lahar.server.live_page import LivePage
from lahar.server.metrics import Metrics
from lahar.server.preparing import Preparer
from lahar.server.replies import ChatReply, CompletionReply
from lahar.server.sandboxes import Sandboxes


def application(engine: Engine, sandboxes: Sandboxes, live: LivePage, log: Logger) -> Starlette:
    name, created, metrics = engine.model.name, int(time.time()), Metrics()
    client, shared = engine.client, (engine, sandboxes, metrics, log)
    described = {"id": name, "object": "model", "created": created, "owned_by": "lahar"}

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [described]})

    async def model(_: Request) -> Response:
        return JSONResponse(described)

    async def health(_: Request) -> Response:
        # Requests wait out a move, but a balancer should send them elsewhere.
        if reason := (await engine.program()).interrupted:
            raise unavailable(f"the model is moving to other workers: {reason}")
        return JSONResponse({"status": "ok"})

    async def status(_: Request) -> Response:
        cluster = (await client.status()).model_dump(mode="json")
        program = await engine.running_program()
        context = program.context if program else None
        return JSONResponse({"model": name, "ready": bool(program), "context": context, **cluster})

    async def scrape(_: Request) -> Response:
        is_ready = bool(await engine.running_program())
        text = metrics.render(await client.status(), is_ready=is_ready)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    chat = Completions(Preparer.chat, ChatReply, *shared)
    completions = Completions(Preparer.completion, CompletionReply, *shared)
    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", scrape),
        *live.routes(),
    ]

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, ApiError):
            return error.response()
        assert isinstance(error, HTTPException)
        asked = request.scope["path"][:100]
        known = ", ".join(route.path for route in routes if "/models/" not in route.path)
        message = f"there is no {request.method} {asked}; the routes are {known}"
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    return Starlette(routes=routes, exception_handlers={ApiError: refuse, HTTPException: refuse})
