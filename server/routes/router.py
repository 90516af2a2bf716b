"""Adds routes whose bodies logitd reads itself, and describes them in the OpenAPI document."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.datastructures import QueryParams

from logitd.frontend.open_params import Body
from logitd.server.access import check_first_key
from logitd.server.bodies import AnyBody, StreamableBody, TensorsBody
from logitd.server.exchange import Answer, Exchange
from logitd.server.service import Service
from logitd.server.uploads import Upload

Handler = Callable[[AnyBody], Answer]

_REFERENCE = "#/components/schemas/{model}"


def _fields(query: QueryParams) -> dict[str, object]:
    """A name that is repeated gives a list."""
    return {name: values if len(values := query.getlist(name)) > 1 else values[0] for name in query}


class Router:
    def __init__(self, app: FastAPI, service: Service) -> None:
        self.app = app
        self.service = service
        self._bodies: list[type[Body]] = []

    def post(
        self, path: str, body: type[AnyBody], reply: type[BaseModel], *, control: bool = False
    ) -> Callable[[Handler[AnyBody]], Handler[AnyBody]]:
        """Its handler runs in a thread.

        A `control` route changes the server. It has threads of its own, and reads the query too.
        """
        service, takes_file = self.service, issubclass(body, TensorsBody)

        def add(handle: Handler[AnyBody]) -> Handler[AnyBody]:
            async def endpoint(request: Request) -> Response:
                if not control:
                    return Exchange(service, service.readers, lambda data: handle(service.parse(data, body, {})))
                check_first_key(request.scope, service.settings)
                pool, query = service.controllers, _fields(request.query_params)
                upload = Upload(service.most_uploaded_bytes, pool) if takes_file else None
                return Exchange(service, pool, lambda data: handle(service.parse(data, body, query)), upload)

            events: dict[str, Any] = {"text/event-stream": {}} if issubclass(body, StreamableBody) else {}
            content: dict[str, Any] = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}}
            if takes_file:
                content["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}
            required = not control or any(field.is_required() for field in body.model_fields.values())
            self._bodies.append(body)
            self.app.post(
                path,
                name=handle.__name__,
                description=handle.__doc__,
                responses={200: {"model": reply, "content": events}},
                openapi_extra={"requestBody": {"required": required, "content": content}},
            )(endpoint)
            return handle

        return add

    def openapi(self) -> dict[str, Any]:
        app = self.app
        if app.openapi_schema is None:
            document = get_openapi(title=app.title, version=app.version, routes=app.routes)
            _, bodies = models_json_schema([(body, "validation") for body in self._bodies], ref_template=_REFERENCE)
            document["components"]["schemas"].update(bodies["$defs"])
            if self.service.settings.api_key:
                document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
                document["security"] = [{"key": []}]
            app.openapi_schema = document
        return app.openapi_schema
