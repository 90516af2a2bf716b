"""The settings that only the server has. A field's description is its help text."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, DirectoryPath, Field

from logitd.settings import keys_in_environment

MIB = 2**20


class ServerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="0 picks a free one")
    served_model_name: list[str] = Field([], description="the model's name in the API, in place of MODEL")

    api_key: list[Annotated[str, Field(pattern=r"^[!-~]+$")]] = Field(
        default_factory=keys_in_environment,
        repr=False,
        description="a key that callers must send, in place of those in LOGITD_API_KEY",
    )
    allow_unauthenticated: bool = Field(False, description="listen beyond loopback without a key")
    allowed_origins: list[str] = Field([], description="a web origin that may call this server, or *")
    enable_weight_updates: DirectoryPath | None = Field(
        None, description="turn on the weight-update routes, for checkpoints under this folder"
    )

    max_body_mib: float = Field(16, gt=0, description="the largest request body")
    max_queued_requests: int = Field(2048, ge=1, description="requests that may wait for their first result")
    max_result_memory_mib: float = Field(4096, gt=0, description="memory for all requests' inputs and unsent results")
    client_timeout: float = Field(60, gt=0, description="seconds before a client that moves no bytes is dropped")
    watchdog_timeout: float = Field(300, gt=0, description="seconds in one step before the engine counts as hung")
    shutdown_timeout: float = Field(30, ge=0, description="seconds that running requests get after SIGTERM")

    log_requests: bool = Field(False, description="log a received and a finished record per request")
    log_requests_level: int = Field(
        2, ge=0, le=3, description="0 is metadata; 1 adds sampling parameters; 2 adds text, shortened; 3 adds it whole"
    )
    log_requests_format: Literal["text", "json"] = Field("text", description="the form of a request record")
    log_dir: Path | None = Field(None, description="the folder for trace.log")

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
