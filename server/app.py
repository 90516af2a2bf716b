"""The ASGI app."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from logitd.frontend.frontend import Frontend
from logitd.server import schemas
from logitd.server.access import Gate
from logitd.server.failures import HttpError
from logitd.server.responses.chat_form import NO_STATE
from logitd.server.routes.inference import add_inference_routes
from logitd.server.routes.info import add_info_routes
from logitd.server.routes.router import Router
from logitd.server.routes.weights import WEIGHT_PATHS, add_weight_routes
from logitd.server.service import Service
from logitd.server.settings import ServerSettings


def create_app(frontend: Frontend, settings: ServerSettings) -> FastAPI:
    """Return an app for any ASGI server with one event loop. It needs no lifespan events."""
    error = {"model": schemas.Error}
    # The stock /docs pages load scripts from other sites.
    app = FastAPI(title="logitd", version="1", docs_url=None, redoc_url=None, responses={"4XX": error, "5XX": error})
    app.state.service = Service(frontend, settings)
    router = Router(app, app.state.service)
    app.openapi = router.openapi  # type: ignore[method-assign]
    add_inference_routes(router)
    add_info_routes(router)
    if settings.enable_weight_updates:
        add_weight_routes(router, settings.enable_weight_updates)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        hint = _why_missing(path) if error.status_code == 404 else ""
        message = f"{request.method} {path:.200}: {error.detail}{hint}"
        return HttpError(error.status_code, message).response(error.headers)

    app.add_middleware(Gate, settings=settings)
    if settings.allowed_origins:
        # Outside the gate, since a browser sends no key with its preflight request.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


def _why_missing(path: str) -> str:
    if path in (*WEIGHT_PATHS, "/is_sleeping"):
        return "; start with --enable-weight-updates DIR"
    return f"; this route {NO_STATE}" if path.startswith(("/v1/responses/resp", "/v1/conversations")) else ""
