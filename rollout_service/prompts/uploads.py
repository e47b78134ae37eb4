"""Rows on their way into a live run: a client's upload is stored unread, and then read as a set's own file is."""

import tempfile
import time
from collections.abc import AsyncIterable
from pathlib import Path

import msgspec

from rollout_service.config.prompts import PromptsConfig
from rollout_service.core.changes import Block
from rollout_service.errors import ConfigError, InvalidRequest, storage_errors
from rollout_service.prompts import files
from rollout_service.prompts.fields import MAX_ROW_BYTES, Records
from rollout_service.prompts.sizes import Allowance
from rollout_service.prompts.table import Table
from rollout_service.prompts.text_files import ROW_TOO_LARGE
from rollout_service.prompts.values import text_or_binary
from rollout_service.protocol import LARGE_INTEGER, MAX_ROWS_BYTES, AddRows
from rollout_service.uploads import path_of_upload, receive_upload

MAX_ROWS_IN_A_CALL = 1_000_000  # they are all held in memory until they have been checked
_TOO_MANY = (
    f"one call may add at most {MAX_ROWS_IN_A_CALL:,} rows and {MAX_ROWS_BYTES >> 20} MiB, unpacked. Split them."
)
_MAX_PACKED_ROW_BYTES = 4 * MAX_ROW_BYTES  # below this, a row whose images are too large is only skipped
_LONG_LIST = b"\xdd"  # in MessagePack, before four bytes of length
ABANDONED_SECONDS = 3600  # for an upload whose call never came


class RowUploads:
    """Clients' uploads of rows. They are kept in the run folder, so that a call can be repeated after a restart."""

    def __init__(self, table: Table) -> None:
        assert table.added is not None
        self._table = table
        self._folder = table.added.path.parent

    async def receive(self, pieces: AsyncIterable[bytes]) -> str:
        """Stores an upload, and returns the name by which a call refers to it."""
        return await receive_upload(self._folder, pieces)

    def store(self, call: AddRows, set_name: str) -> Block | None:
        """Checks an upload's rows and makes them durable. Returns None if it is gone, as in a repeated call."""
        path = path_of_upload(self._folder, call.upload)
        if not path.exists():
            return None
        [source] = [each for each in self._table.sources if each.label == set_name]
        try:
            if call.file is None:
                return self._table.store(source, _read_dicts(path), origin=f"The rows for {set_name}")
            return self._table.store(source, _read_file(path, call.file, source), origin=call.file)
        except ConfigError as error:
            raise InvalidRequest(f"{error} No row was added.") from None

    def discard(self, upload: str) -> None:
        """Deletes an upload, and any others whose call never came."""
        with storage_errors(self._folder):
            path_of_upload(self._folder, upload).unlink(missing_ok=True)
            for path in self._folder.glob("*.upload"):
                if path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                    path.unlink()


def _read_file(upload: Path, name: str, source: PromptsConfig) -> Records:
    """Yields an uploaded file's records. A link gives it the suffix of `name`, and errors call it by that name."""
    allowance = Allowance(MAX_ROWS_IN_A_CALL, MAX_ROWS_BYTES, _TOO_MANY)
    with storage_errors(upload.parent), tempfile.TemporaryDirectory(dir=upload.parent) as folder:
        link = Path(folder, f"rows{files.format_of(Path(name)) or ''}")
        link.symlink_to(upload.absolute())
        try:
            yield from files.read_records(source.model_copy(update={"path": link}), allowance)
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(link), name)) from None


def _read_dicts(upload: Path) -> Records:
    with storage_errors(upload):
        content = upload.read_bytes()
    if content.startswith(_LONG_LIST) and int.from_bytes(content[1:5]) > MAX_ROWS_IN_A_CALL:
        raise ConfigError(f"The rows: {_TOO_MANY}")
    try:
        for number, record in enumerate(msgspec.msgpack.decode(content, type=list[msgspec.Raw]), 1):
            if len(record) > _MAX_PACKED_ROW_BYTES:
                raise ConfigError(f"The rows, row {number}: {ROW_TOO_LARGE}.")
            yield f"row {number}", _as_in_a_file(msgspec.msgpack.decode(record))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The upload is no list of rows in MessagePack ({error}). For a file, give `file`.") from None


def _as_in_a_file(value: object) -> object:
    """Converts an uploaded value to what a file would give: keys become text, and so do bytes that are UTF-8."""
    match value:
        case dict():
            return {str(key): _as_in_a_file(item) for key, item in value.items()}
        case list():
            return [_as_in_a_file(item) for item in value]
        case bytes():
            return text_or_binary(value)
        case msgspec.msgpack.Ext() if value.code == LARGE_INTEGER:
            return int(bytes(value.data))
    return value
