"""The one exception tree. It imports nothing, so every layer may raise from it."""


class LogitdError(Exception):
    """The base of every error that logitd raises on purpose."""


class InvalidRequestError(LogitdError, ValueError):
    """A caller's mistake. `param` is the field at fault, spelt as the caller sent it."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class UnknownModelError(InvalidRequestError):
    """A name that is neither the model's nor an adapter's."""

    def __init__(self, message: str, param: str = "model") -> None:
        super().__init__(message, param, "model_not_found")


class StartupError(LogitdError, ValueError):
    """A model or a setting that cannot be served. The message is one line that says what to do."""


class OverloadedError(LogitdError):
    """The queue or the result memory is full; the same request may succeed later."""


class EngineError(LogitdError, RuntimeError):
    """The engine failed while it served a valid request."""


class UnavailableError(EngineError):
    """The engine is sound, but asleep or short of room. The same call may succeed later."""

    def __init__(self, message: str, code: str = "no_room") -> None:
        super().__init__(message)
        self.code = code


class AbortedError(EngineError):
    """A pause ended a request before it had the scores that it was sent for."""

    def __init__(self) -> None:
        super().__init__("a pause aborted this request before it was scored; send it again")
