"""The routes that tell of the server and its models."""

from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lahar.server.engine import Engine, Engines
from lahar.server.intake import Json
from lahar.server.metrics import Metrics


def monitoring_routes(engines: Engines, metrics: Metrics) -> list[Route]:
    started = datetime.now(UTC).replace(microsecond=0)

    async def described(engine: Engine) -> Json:
        """With the fields of OpenAI, vLLM and Anthropic."""
        await engine.running_program()
        name = engine.model.name
        return {
            "id": name,
            "object": "model",
            "created": int(started.timestamp()),
            "owned_by": "lahar",
            "max_model_len": engine.context,
            "type": "model",
            "display_name": name,
            "created_at": started.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": engine.context,
        }

    async def models(_: Request) -> Response:
        data = [await described(engine) for engine in engines]
        page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return JSONResponse({"object": "list", "data": data, **page})

    async def model(request: Request) -> Response:
        return JSONResponse(await described(engines.named(request.path_params["name"])))

    async def health(_: Request) -> Response:
        await engines.check_health()
        return JSONResponse({"status": "ok"})

    async def status(_: Request) -> Response:
        cluster, engine = (await engines.client.status()).model_dump(mode="json"), engines.latest
        program = await engine.running_program()
        own = {"ready": bool(program), "context": program.context if program else None}
        return JSONResponse({"model": engine.model.name, **own, **cluster})

    async def scrape(_: Request) -> Response:
        is_ready = bool(await engines.latest.running_program())
        text = metrics.render(await engines.client.status(), is_ready=is_ready)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route("/models", models),
        Route("/models/", models),
        Route("/models/{name:path}", model),
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", scrape),
    ]
