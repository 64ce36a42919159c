"""The page at `/`, and the data that it polls. It shows the model that was used last."""

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from lahar.protocol.graph import Graph
from lahar.protocol.logs import Logger
from lahar.protocol.timing import Placed
from lahar.scheduler.reports.live import Live
from lahar.scheduler.reports.pages import page
from lahar.server.access import has_key
from lahar.server.engine import Engines
from lahar.server.request_timings import RecentRequests

_PRIVATE = {"cache-control": "no-store", "x-frame-options": "DENY"}


class LivePage:
    def __init__(self, engines: Engines, api_key: str | None, log: Logger) -> None:
        self.requests = RecentRequests(log)
        self._engines = engines
        self._api_key = api_key
        self._graphs = {each: Graph.from_document(each.model.outline) for each in engines}
        self._shown: int | None = None
        self._live = Live(lambda: self._shown)

    async def follow(self) -> None:
        async for event in self._engines.client.follow():
            engine = self._engines.latest
            if isinstance(event, Placed) and (program := await engine.running_program()):
                self._shown = program.id
            self._live.add(event)

    def routes(self) -> list[Route]:
        async def shell(request: Request) -> Response:
            if self._api_key and not has_key(self._api_key, request.headers):
                headers = _PRIVATE | {"www-authenticate": "Bearer"}
                return HTMLResponse(page("live", None), 401, headers)
            return HTMLResponse(page("live", None), headers=_PRIVATE)

        async def data(_: Request) -> Response:
            engine = self._engines.latest
            program, cluster = await engine.running_program(), await self._engines.client.status()
            self._shown = program.id if program else self._shown
            content = {
                "model": engine.model.name,
                "ready": program is not None,
                "cluster": cluster.model_dump(mode="json"),
                "dropped_events": cluster.dropped_events,
                "requests": list(self.requests.entries),
                "can_chat": bool(engine.model.tokenizer.template and not engine.model.recipe),
                "timing": await self._live.snapshot(lambda: self._graphs[engine])
                if program or not self._engines.take_turns
                else None,
            }
            return JSONResponse(content, headers=_PRIVATE)

        return [Route("/", shell), Route("/live", data)]
