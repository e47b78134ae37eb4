"""The tokens that let a caller read samples and change the run."""

import contextlib
import hmac
import logging
import secrets
import socket
from collections.abc import Iterator
from typing import TextIO

from aiohttp import web

from rollout_service.client.address import link_to
from rollout_service.client.token_files import TokenFile
from rollout_service.protocol import TOKEN_VARIABLE, token_folder

_log = logging.getLogger(__name__)


class Credentials:
    """The tokens that a service accepts: one that it makes at each start, and any that its user has `chosen`.

    Only the first is ever written or printed, so what a file or a log holds is worthless once the service has ended.
    """

    def __init__(self, chosen: str | None) -> None:
        self.chosen = chosen
        self.made = secrets.token_hex(24)
        self._file: TokenFile | None = None

    def admit(self, request: web.Request) -> bool:
        """Whether the request has a valid token. If not, the token file is written again, for a client that retries."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if any(hmac.compare_digest(given, f"Bearer {token}".encode()) for token in (self.made, self.chosen) if token):
            return True
        if self._file:
            self._file.restore()
        return False

    @contextlib.contextmanager
    def published(self, listener: socket.socket) -> Iterator[None]:
        """Keeps the service's own token in a file that this user's clients find.

        Enter it before serving any request.
        """
        self._file = TokenFile(listener, self.made)
        try:
            self._file.write()
        except OSError as error:
            if not self.chosen:
                message = "Cannot leave the token in %s: %s. Connect with the printed link, or set %s."
                _log.warning(message, token_folder(), error.strerror or error, TOKEN_VARIABLE)
        try:
            yield
        finally:
            self._file.remove()

    def announce(self, url: str, stream: TextIO) -> None:
        """Prints the link to the status page. It has the token, unless the user chose one and the stream is a log."""
        link = url if self.chosen and not stream.isatty() else link_to(url, self.made)
        print(f"Serving on {link}", file=stream, flush=True)
