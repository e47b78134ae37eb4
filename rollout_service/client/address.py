"""Where a service is: at a URL, or wherever its run folder says at the moment."""

import http.client
import os
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from rollout_service.errors import InvalidRequest
from rollout_service.protocol import ADDRESS_FILE


class Address:
    def __init__(self, given: str | os.PathLike[str]) -> None:
        self.url = text = os.fspath(given)
        reads_as_a_path = "://" not in text and (text.startswith(("/", ".", "~")) or os.path.isdir(text))
        is_folder = not isinstance(given, str) or reads_as_a_path
        self._file = Path(text, ADDRESS_FILE).expanduser() if is_folder else None
        if not self._file:
            self.url = _parts_of(text).geturl()

    def open(self, timeout: float) -> tuple[http.client.HTTPConnection, str]:
        """Returns a connection, and the path under which the routes lie."""
        if self._file:
            self.url = self._file.read_text().strip()
        parts = _parts_of(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        return kind(parts.netloc, timeout=timeout), parts.path.rstrip("/")


def _parts_of(url: str) -> SplitResult:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and not parts.username and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InvalidRequest("The service's address should look like http://127.0.0.1:8080, or be its run_dir.")
