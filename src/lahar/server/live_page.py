"""The page at `/`, and the data that it polls."""

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from lahar.protocol.client.asynchronous import AsyncClient
from lahar.scheduler.reports.live import Live
from lahar.scheduler.reports.outlet import TimingOutlet
from lahar.scheduler.reports.pages import page
from lahar.server.access import has_key
from lahar.server.engine import Engine

_PRIVATE = {"cache-control": "no-store", "x-frame-options": "DENY"}


class LivePage:
    """Make it before the model loads, so that it sees the placement."""

    def __init__(self, engine: Engine, timings: TimingOutlet, api_key: str | None) -> None:
        self.timings = timings
        self._engine = engine
        self._api_key = api_key
        self._live = Live(lambda: engine.program()._id if engine.is_ready else None)
        timings.listeners.append(self._live.add)

    def routes(self, client: AsyncClient) -> list[Route]:
        engine = self._engine

        async def shell(request: Request) -> Response:
            if self._api_key and not has_key(self._api_key, request.headers):
                headers = _PRIVATE | {"www-authenticate": "Bearer"}
                return HTMLResponse(page("live", None), 401, headers)
            return HTMLResponse(page("live", None), headers=_PRIVATE)

        async def data(_: Request) -> Response:
            content = {
                "model": engine.model.name,
                "ready": engine.is_ready,
                "cluster": (await client.status()).model_dump(mode="json"),
                "dropped_events": self.timings.dropped,
                "timing": await self._live.snapshot(lambda: engine.model.graph),
            }
            return JSONResponse(content, headers=_PRIVATE)

        return [Route("/", shell), Route("/live", data)]
