"""Finds a service from its URL, its printed link or its run folder."""

import http.client
import os
import re
from pathlib import Path
from urllib.parse import SplitResult, parse_qs, urlsplit

from rollout_service.errors import InvalidRequest
from rollout_service.protocol import ADDRESS_FILE

_RELATIVE_PATH = re.compile(r"(?!localhost/)[^/.:]+/.*")  # a host with a path after it has a dot in its name, or a port


def link_to(url: str, token: str) -> str:
    """The status page's address with a token, in the fragment, which a browser sends to no server."""
    return f"{url}/#token={token}"


class Address:
    """A service's address: a URL, or a run folder whose address file is read again for each connection.

    A name that may be either, such as `example`, is taken for a host until that folder exists.
    """

    def __init__(self, given: str | os.PathLike[str]) -> None:
        self.url = self._given = os.fspath(given)
        reads_as_a_path = self._given.startswith(("/", ".", "~")) or _RELATIVE_PATH.fullmatch(self._given)
        self._is_folder = not isinstance(given, str) or bool(reads_as_a_path)
        self._folder = Path(given).expanduser().absolute()  # the trainer may change its directory
        self.token: str | None = None  # if a service's printed link was given
        if not self._names_a_folder():
            parts = _parts_of(self._given)
            self.url = parts._replace(path=parts.path.rstrip("/"), fragment="").geturl()
            self.token = next(iter(parse_qs(parts.fragment).get("token", [])), None)

    def open(self, timeout: float) -> tuple[http.client.HTTPConnection, str]:
        """Returns a connection, and the path under which the routes lie."""
        if self._names_a_folder():
            self.url = (self._folder / ADDRESS_FILE).read_text().strip()
        parts = _parts_of(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        return kind(parts.netloc, timeout=timeout), parts.path.rstrip("/")

    def _names_a_folder(self) -> bool:
        self._is_folder = self._is_folder or ("://" not in self._given and os.path.isdir(self._folder))
        return self._is_folder


def _parts_of(url: str) -> SplitResult:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and not parts.username and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InvalidRequest("The service's address should look like http://127.0.0.1:8080, or be its run_dir.")
