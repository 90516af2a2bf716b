"""One client's connection, with a deadline for the times when no request is being answered."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Connection(HttpToolsProtocol):
    """uvicorn times only the silence after a reply, and any byte stops that clock for good.

    Here a client has `client_timeout` in all to send a header, or the rest of a body that was refused unread.
    A header that arrives whole on a kept-alive connection sets no timer.
    """

    def __init__(self, *, client_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._client_timeout = client_timeout
        self._between_requests = False
        self._cutoff: asyncio.TimerHandle | None = None
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_cutoff()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._between_requests = False  # Blank lines count too, though the parser begins no message for them.
        super().data_received(data)
        self._watch()

    def on_message_begin(self) -> None:
        self._between_requests = False  # One read may end a request and begin the next.
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._cancel_cutoff()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._between_requests = True
        self._cancel_cutoff()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()

    def drop_if_unread(self) -> None:
        """Closing waits until the last bytes are read. Give up if none were since the previous call."""
        if self.transport.is_closing():
            before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
            if before == self._unsent:
                self.transport.abort()

    def _watch(self) -> None:
        if (self.cycle and not self.cycle.response_complete) or self.transport.is_closing():
            return
        if not self._between_requests:
            self._cutoff = self._cutoff or self.loop.call_later(self._client_timeout, self.transport.close)
        elif not self.timeout_keep_alive_task:  # The body ended after its reply.
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _cancel_cutoff(self) -> None:
        if self._cutoff:
            self._cutoff.cancel()
            self._cutoff = None
