"""The routes that do not run the model: the page, health, metrics and the tokenizer."""

from typing import Any

from fastapi import HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from logitd.errors import InvalidRequestError
from logitd.server import schemas
from logitd.server.bodies import DetokenizeBody, TokenizeBody
from logitd.server.page import PAGE_PATHS, page_file
from logitd.server.routes.router import Router
from logitd.tokenization.lengths import Length

_NO_KEY: dict[str, Any] = {"security": []}
_MOST_DETOKENIZED = 2**22  # Ids.


def add_info_routes(router: Router) -> None:
    app, service = router.app, router.service
    frontend, tokenizer = service.frontend, service.frontend.tokenizer

    @app.get("/", response_class=Response, responses={200: {"content": {"text/html": {}}}}, openapi_extra=_NO_KEY)
    def page() -> Response:
        """A page that shows a text's or a chat's logprobs."""
        return page_file("/")

    @app.get("/static/{name}", include_in_schema=False)
    def page_part(name: str) -> Response:
        if (path := f"/static/{name}") not in PAGE_PATHS:
            raise HTTPException(404)
        return page_file(path)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", openapi_extra=_NO_KEY)
    async def health() -> schemas.Status:
        """503 when the engine has died or hangs; 200 otherwise, however busy it is."""
        if fault := service.fault():
            raise fault
        return schemas.Status(status="ok")

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def describe(name: str) -> schemas.Model:
        """It cannot fail, since a trainer may unload an adapter at any time."""
        names, longest = service.models, service.engine.max_model_len
        root = frontend.config.model if name in names.served else name
        parent = names.parent(name)
        return schemas.Model(id=name, created=service.started_at, root=root, parent=parent, max_model_len=longest)

    @app.get("/v1/models")
    async def models() -> schemas.Models:
        """The model under each of its names, and then the adapters."""
        return schemas.Models(data=[*map(describe, service.models.listed)])

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> schemas.Model:
        """The model under one of its names, or an adapter."""
        names = service.models
        names.adapter(name)  # It refuses an unknown one.
        return describe(name if name in names.listed else names.served[0])

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> schemas.TokenizerInfo:
        """The special tokens and the chat template."""
        return schemas.TokenizerInfo.model_validate(tokenizer, from_attributes=True)

    @router.post("/tokenize", TokenizeBody, schemas.Tokenized)
    def tokenize(body: TokenizeBody) -> dict[str, Any]:
        """The ids of a prompt or a conversation, also of one that is longer than the context."""
        if body.prompt is not None and body.messages is None:
            ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
        elif body.prompt is None and body.messages is not None:
            chat = frontend.inputs.render(body.messages, body)
            [(ids, _)] = chat.encoder.encode([chat.text], Length("messages"), start=bool(body.add_special_tokens))
        else:
            raise InvalidRequestError("give either prompt or messages", "prompt")
        strings = [tokenizer.token_strings[token] for token in ids] if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": service.engine.max_model_len, "tokens": ids, "token_strs": strings}

    @router.post("/detokenize", DetokenizeBody, schemas.Detokenized)
    def detokenize(body: DetokenizeBody) -> dict[str, Any]:
        """The text of some ids."""
        return {"prompt": tokenizer.decode(frontend.inputs.ids(body.tokens, "tokens", _MOST_DETOKENIZED))}
