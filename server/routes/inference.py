"""The routes that run the model."""

from logitd.errors import InvalidRequestError
from logitd.frontend.inputs import as_list
from logitd.frontend.open_params import ScoreBody
from logitd.server import schemas
from logitd.server.bodies import ChatBody, CompletionBody, GenerateBody
from logitd.server.replies import ChatReply, CompletionReply, GenerateReply, Reply, ScoreReply
from logitd.server.responses.body import ResponsesBody
from logitd.server.responses.reply import ResponsesReply
from logitd.server.routes.router import Router


def add_inference_routes(router: Router) -> None:
    frontend, table = router.service.frontend, router.service.table

    @router.post("/v1/completions", CompletionBody, schemas.Completion)
    def complete(body: CompletionBody) -> Reply:
        """Continue or score prompts."""
        field = "prompt" if body.prompt_token_ids is None else "prompt_token_ids"
        return CompletionReply(frontend.complete(getattr(body, field), body, field=field), body, body, table)

    @router.post("/v1/chat/completions", ChatBody, schemas.ChatCompletion)
    def chat(body: ChatBody) -> Reply:
        """Answer a conversation."""
        if body.stream and body.packed:
            message = 'logprobs_format "base64" cannot be streamed on chat: clients would join its chunks wrongly'
            raise InvalidRequestError(message, "logprobs_format")
        generation = frontend.chat(body.messages, body, prompt_token_ids=body.prompt_token_ids)
        return ChatReply(generation, body, body, table)

    @router.post("/v1/responses", ResponsesBody, schemas.Response)
    def respond(body: ResponsesBody) -> Reply:
        """Answer a conversation in the form of OpenAI's Responses API. Nothing is stored."""
        return ResponsesReply(body.as_chat(frontend), body, table, frontend.tokenizer)

    @router.post("/v1/logprobs", ScoreBody, schemas.Scores)
    def score(body: ScoreBody) -> Reply:
        """Score continuations without generating."""
        return ScoreReply(frontend.score(body), body, table)

    @router.post("/inference/v1/generate", GenerateBody, schemas.Generated)
    def generate(body: GenerateBody) -> Reply:
        """Continue token ids, for training loops."""
        params = body.sampling_params
        if params.echo:
            raise InvalidRequestError("echo needs a route that returns text; use prompt_logprobs", "echo")
        shared = {name: value for name in ("model", "cache_salt", "priority") if (value := getattr(body, name))}
        params = params.model_copy(update=shared) if shared else params
        body.model = params.model  # The reply names it.
        prompt = as_list(body.token_ids, "token_ids", "a list of token ids")
        generation = frontend.complete([prompt], params, field="token_ids", default_max_tokens=None)
        return GenerateReply(generation, body, params, table)
