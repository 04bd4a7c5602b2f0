"""The viewer's routes, and who may read them. They only read, and the page is their only client."""

import asyncio
import ipaddress
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from pipeline.inputs.vocabulary import Vocabulary, local_vocabulary
from pipeline.protocol.codec import encodable, strict_json
from pipeline.protocol.errors import InvalidRequest, PipelineError, explain
from pipeline.protocol.images import ImageHash, web_image
from pipeline.runtime.http_server import create_app, error_response, require_key
from pipeline.viewer.comparison import Comparer
from pipeline.viewer.detail import GroupDetail, Tokens
from pipeline.viewer.sources.protocol import About, Gone, Source, Unreachable
from pipeline.viewer.table import Outcome, TableQuery

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' blob:; "  # the page fetches a group's images itself, as that needs the key
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

_PAGE = Path(__file__).with_name("page")


async def guard(
    request: Request, handle: Callable[[Request], Awaitable[Response]], *, key: str | None
) -> Response:
    """Answer a request, or refuse it."""
    try:
        _authorize(request, key)
        response = await handle(request)
    except HTTPException as refusal:
        response = error_response(refusal)
    response.headers.update(_HEADERS)
    return response


def _authorize(request: Request, key: str | None) -> None:
    """Refuse other sites, and require the key for data. The page's own files hold none."""
    is_data = request.scope["path"].startswith("/api/")  # `url` is built from the Host header
    is_link = request.headers.get("sec-fetch-dest") == "document" and not is_data
    if not key and not _is_loopback(request.url.hostname or ""):
        # Another site can point a name of its own at 127.0.0.1.
        raise HTTPException(403, "without --api-key, open the page at localhost or 127.0.0.1")
    if _is_from_another_site(request) and not is_link:
        raise HTTPException(403, "other sites may not read this page")
    if key and is_data:
        require_key(request, key)


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_from_another_site(request: Request) -> bool:
    """Browsers send `Origin` with a GET only to another origin, and the other header only to secure ones."""
    site = request.headers.get("sec-fetch-site")
    if site:
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


class _NoQuery(BaseModel):
    pass


class _GroupQuery(BaseModel):
    key: str
    id: str  # shows whether another group has taken the place of `key`


class _TokensQuery(_GroupQuery):
    sample: NonNegativeInt
    sequence: NonNegativeInt


class _ImageQuery(BaseModel):
    key: str  # of its group
    hash: ImageHash


class Sources(BaseModel):
    """What the page can show. The number of a run is its place here, from 1."""

    sources: list[About]


class Viewer:
    """Answers one request at a time from a source."""

    def __init__(self, source: Source, vocabulary: Vocabulary | None) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._opened: dict[str, Outcome] = {}  # the last group, for the requests for its tokens
        self._lock = asyncio.Lock()

    async def overview(self, _: _NoQuery) -> Response:
        async with self._lock:
            return _json(*await self._source.overview())

    async def groups(self, query: TableQuery) -> Response:
        async with self._lock:
            reading = await self._source.read(query)
            return _json(reading, self._source.index.page(query))

    async def group(self, query: _GroupQuery) -> Response:
        async with self._lock:
            self._opened = {}
            return _json(GroupDetail.of(await self._find(query), await self._load_vocabulary()))

    async def tokens(self, query: _TokensQuery) -> Response:
        async with self._lock:
            group = (await self._find(query)).group
            try:
                chosen = (group.samples if group else [])[query.sample]
                chosen = [chosen, *(chosen.branches or [])][query.sequence]
            except IndexError:
                raise Gone("The group has no such sample.") from None
            assert group
            return _json(Tokens.of(chosen, group, await self._load_vocabulary()))

    async def image(self, query: _ImageQuery) -> Response:
        async with self._lock:
            file = await self._source.image(query.key, query.hash)
        media_type, file = await asyncio.to_thread(web_image, file)  # refuses SVG, which may hold scripts
        return Response(file, media_type=media_type)

    async def _find(self, query: _GroupQuery) -> Outcome:
        key, id = query.key, query.id
        outcome = self._opened.get(key) or await self._source.find(key)
        if not outcome or encodable(outcome.id) != id:
            is_live = self._source.about.kind == "live"
            why = "A live run keeps only its latest groups." if is_live else "Its file has changed."
            raise Gone(f"The group {id!r} is not there any more. {why}")
        self._opened = {key: outcome}
        return outcome

    async def _load_vocabulary(self) -> Vocabulary | None:
        if self._vocabulary is None:
            found = map(local_vocabulary, await self._source.models())
            self._vocabulary = next((vocabulary for vocabulary in found if vocabulary is not None), None)
        return self._vocabulary


def create(*sources: Source, key: str | None = None, vocabulary: Vocabulary | None = None) -> Starlette:
    """Build the app. Without a `vocabulary`, it looks for that of each source's model on this machine."""
    viewers = [Viewer(source, vocabulary) for source in sources]
    comparer = Comparer(sources)

    async def about(_: Request) -> Response:
        return _json(Sources(sources=[source.about for source in sources]))

    async def comparison(_: Request) -> Response:
        return _json(comparer.compare())

    app = create_app(
        [
            Route("/api/about", about),
            Route("/api/comparison", comparison),
            _route(viewers, Viewer.overview, _NoQuery),
            _route(viewers, Viewer.groups, TableQuery),
            _route(viewers, Viewer.group, _GroupQuery),
            _route(viewers, Viewer.tokens, _TokensQuery),
            _route(viewers, Viewer.image, _ImageQuery),
            Mount("/", StaticFiles(directory=_PAGE, html=True)),
        ]
    )
    app.add_middleware(BaseHTTPMiddleware, dispatch=partial(guard, key=key))
    return app


def _route(
    viewers: Sequence[Viewer],
    method: Callable[[Viewer, Any], Awaitable[Response]],
    query_type: type[BaseModel],
) -> Route:
    """Serve a method at `/api/` and its name. `run` chooses the viewer, by default the first."""
    by_run = {str(number): viewer for number, viewer in enumerate(viewers, 1)}

    async def endpoint(request: Request) -> Response:
        params = dict(request.query_params)
        if not (viewer := by_run.get(params.pop("run", "1"))):
            raise InvalidRequest(f"run: expected a number from 1 to {len(viewers)}")
        try:
            query = query_type.model_validate(params)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None
        try:
            return await method(viewer, query)
        except Gone as error:
            return error_response(error, 404)
        except Unreachable as error:
            body = {"error": {"message": error.problem.text, "command": error.problem.command}}
            return JSONResponse(body, 503)
        except (InvalidRequest, OSError) as error:  # the source is at fault, not the request
            return error_response(error, 500)
        except sqlite3.OperationalError as error:
            raise PipelineError(
                f"The index cannot be written: {error}. Start again with another TMPDIR."
            ) from None

    return Route(f"/api/{method.__name__}", endpoint)


def _json(*parts: BaseModel) -> Response:
    """Answer with the fields of all parts. Users' data may hold NaN, bytes and lone surrogates."""
    fields = {name: value for part in parts for name, value in part.model_dump().items()}
    return Response(strict_json(fields, ascii=True), media_type="application/json")
