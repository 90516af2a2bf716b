"""What a request's `model` may be, and which weights each name stands for."""

from logitd.engine.engine import Engine
from logitd.engine.request import DEFAULT_ADAPTER
from logitd.engine.updates import WeightsId
from logitd.errors import InvalidRequestError, UnknownModelError

_LONGEST_NAME = 256


class ModelNames:
    def __init__(self, engine: Engine) -> None:
        self.served = [engine.config.model]  # A server may give others.
        self._engine = engine
        # If the model that was given is an adapter, the served names are that adapter's, and its base keeps its own.
        base = engine.origin.settings.model
        self._own_base = None if base == engine.config.model else base

    @property
    def base(self) -> str:
        return self._own_base or self.served[0]

    @property
    def listed(self) -> list[str]:
        adapters = [name for name in self._engine.adapters if not (self._own_base and name == DEFAULT_ADAPTER)]
        return list(dict.fromkeys([*self.served, self.base, *adapters]))

    @property
    def default_weights(self) -> WeightsId:
        adapter = self._engine.adapters.get(DEFAULT_ADAPTER)
        return adapter.weights if adapter else self._engine.weights

    def adapter(self, name: str | None) -> str | None:
        """The value for `Request.adapter`. An adapter may take over a name of the model's, as prime-rl's does."""
        if name in self._engine.adapters:
            return name
        if not name or name == DEFAULT_ADAPTER or (self._own_base and name in self.served):
            return DEFAULT_ADAPTER
        if name in self.served or name == self._own_base:
            return None
        adapters = ", and /v1/models lists its adapters" if self._engine.adapters else ""
        raise UnknownModelError(f"model {name!r:.200} is not served here; the model is {self.served[0]!r}{adapters}")

    def parent(self, name: str) -> str | None:
        """The base's name, if this one is an adapter's."""
        own = DEFAULT_ADAPTER if self._own_base and name in self.served else name
        return self.base if {name, own} & self._engine.adapters.keys() else None

    def in_reply(self, name: str | None) -> str:
        return self.served[0] if not name or name == DEFAULT_ADAPTER or name in self.served else name

    def check_adapter_name(self, name: object, *, replacing: bool = True) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise InvalidRequestError(f"lora_name must be 1 to {_LONGEST_NAME} printable characters", "lora_name")
        if name in self._engine.adapters and not replacing:
            raise InvalidRequestError(f"the adapter {name!r} has already been loaded", "lora_name")
