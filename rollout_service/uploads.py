"""A client's file, stored unread in the run folder until the call that refers to it comes."""

import asyncio
import uuid
from collections.abc import AsyncIterable
from pathlib import Path

from rollout_service.errors import storage_errors


def path_of_upload(folder: Path, upload: str) -> Path:
    """Returns the path at which `receive_upload` stored the upload with this id."""
    return folder / f"{upload}.upload"


async def receive_upload(folder: Path, pieces: AsyncIterable[bytes]) -> str:
    """Writes an uploaded file into `folder`, and returns the id by which a later call refers to it."""
    upload = uuid.uuid4().hex
    with storage_errors(folder):
        folder.mkdir(exist_ok=True)
        with path_of_upload(folder, upload).open("wb") as file:
            async for piece in pieces:
                await asyncio.to_thread(file.write, piece)
    return upload
