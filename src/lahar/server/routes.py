"""The routes of the API. Each is there with and without `/v1`."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lahar.server.apis import (
    completions,
    embeddings,
    messages,
    response_requests,
    responses,
    tokens,
)
from lahar.server.apis.response_store import ResponseStore
from lahar.server.batcher import Batcher
from lahar.server.embedding import answer_texts
from lahar.server.engine import Engine
from lahar.server.errors import ApiError
from lahar.server.generation import Generation
from lahar.server.handling import Handling
from lahar.server.intake import Handler
from lahar.server.live_page import LivePage
from lahar.server.metrics import Metrics
from lahar.server.monitoring import monitoring_routes


def application(
    handling: Handling, batchers: Mapping[Engine, Batcher], live: LivePage
) -> Starlette:
    metrics, store = Metrics(), handling.store
    generation = partial(Generation, handling, metrics, live.requests)
    pooling = partial(answer_texts, handling, batchers)
    posted: dict[str, Callable[..., Awaitable[object]]] = {
        "/chat/completions": generation(completions.prepare_chat, completions.ChatReply),
        "/completions": generation(completions.prepare_completion, completions.CompletionReply),
        "/responses": generation(
            response_requests.prepare_response,
            partial(responses.ResponseReply, store),
            response_requests.references,
        ),
        "/messages": generation(messages.prepare_message, messages.MessageReply),
        "/messages/count_tokens": _answered_by(messages.count_message, handling),
        "/embeddings": partial(pooling, "embed", embeddings.prepare_embeddings),
        "/rerank": partial(pooling, "rerank", embeddings.prepare_ranking),
        "/tokenize": _answered_by(tokens.tokenize, handling),
        "/detokenize": _answered_by(tokens.detokenize, handling),
    }
    bare = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posted.items()),
        Route("/responses/{id}", _stored_response(store), methods=["GET", "DELETE"]),
        *monitoring_routes(handling.engines, metrics),
    ]
    versioned = [Route(f"/v1{r.path}", r.endpoint, methods=list(r.methods or ())) for r in bare]

    async def refuse(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if not isinstance(error, HTTPException):
            return (await handling.explained(error, None)).response(path)
        known = ", ".join(r.path for r in versioned if "{" not in r.path and r.path[-1] != "/")
        message = f"there is no {request.method} {path[:100]}; the routes are {known}"
        response = ApiError(message, status=error.status_code).response(path)
        response.headers.update(error.headers or {})
        return response

    handlers = dict.fromkeys([ApiError, HTTPException, OSError], refuse)
    return Starlette(routes=[*versioned, *bare, *live.routes()], exception_handlers=handlers)


def _answered_by(handler: Handler[str], handling: Handling) -> Callable[..., Awaitable[Response]]:
    """For a request that needs only a tokenizer."""

    async def endpoint(request: Request) -> Response:
        if not handling.engines.take_turns:
            await handling.engines.latest.running_program()
        async with AsyncExitStack() as lease:
            handled = await handling.handle(request.scope["body"], handler, lease)
        return Response(handled.result, media_type="application/json")

    return endpoint


def _stored_response(store: ResponseStore) -> Callable[..., Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        id = request.path_params["id"]
        if request.method != "DELETE":
            return Response(store.response(id), media_type="application/json")
        store.remove(id)
        return JSONResponse({"id": id, "object": "response", "deleted": True})

    return endpoint
