"""A client's file, stored unread in the run folder until the call that refers to it comes."""

import asyncio
import uuid
from collections.abc import AsyncIterable
from pathlib import Path

from rollout_service.errors import storage_errors


def path_of_upload(folder: Path, upload: str) -> Path:
    """Where `receive_upload` has put it."""
    return folder / f"{upload}.upload"


async def receive_upload(folder: Path, pieces: AsyncIterable[bytes]) -> str:
    """Gives the name by which a call refers to it."""
    upload = uuid.uuid4().hex
    with storage_errors(folder):
        folder.mkdir(exist_ok=True)
        with path_of_upload(folder, upload).open("wb") as file:
            async for piece in pieces:
                await asyncio.to_thread(file.write, piece)
    return upload
