"""The run's own copies of LoRA adapters, from which any engine can load the current one at any time."""

import hashlib
import json
import shutil
import time
import uuid
from collections.abc import AsyncIterable, Collection
from pathlib import Path

from safetensors.numpy import save

from rollout_service.core.events import WeightsIdentity
from rollout_service.core.messages import NO_CHANGE
from rollout_service.disk import publish, sync_path
from rollout_service.errors import storage_errors
from rollout_service.model.files import ADAPTER_CONFIG
from rollout_service.uploads import path_of_upload, receive_upload
from rollout_service.weights.format.adapters import WEIGHTS_FILE, PlainAdapter
from rollout_service.weights.format.files import checksums_of, tensors_in
from rollout_service.weights.format.layout import digest_of

ABANDONED_SECONDS = 3600  # for an upload whose call never came


class AdapterStore:
    """Keeps each adapter in the run folder as a PEFT folder, named by its hash. Methods that are not async block."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "adapters"

    def upload_path(self, upload: str) -> Path:
        return path_of_upload(self.folder, upload)

    async def receive(self, pieces: AsyncIterable[bytes]) -> str:
        """Stores a client's file unread, and returns the name by which its call refers to it."""
        return await receive_upload(self.folder, pieces)

    def add(self, adapter: PlainAdapter) -> WeightsIdentity:
        """Writes an adapter durably, since the journal will name it, and returns its name and digest."""
        config = json.dumps(adapter.config).encode()
        weights = save(adapter.tensors, {"format": "pt"})
        content = hashlib.sha256(config)
        content.update(weights)
        name = content.hexdigest()[:16]
        with storage_errors(self.folder):
            if not (self.folder / name).exists():
                self._write(name, {ADAPTER_CONFIG: config, WEIGHTS_FILE: weights})
            checksums = checksums_of(tensors_in([self.folder / name / WEIGHTS_FILE]), "The adapter")
        if not any(up.any() for _, up in adapter.factors.values()):
            return WeightsIdentity(adapter=name, digest=NO_CHANGE)
        return WeightsIdentity(adapter=name, digest=f"{adapter.scale:g}*{digest_of(checksums)}")

    def keep_only(self, names: Collection[str]) -> None:
        for path in self.folder.iterdir():
            if path.is_dir() and path.name not in names:
                shutil.rmtree(path, ignore_errors=True)
            elif path.is_file() and path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                path.unlink(missing_ok=True)

    def _write(self, name: str, files: dict[str, bytes]) -> None:
        draft = self.folder / f"{uuid.uuid4().hex}.draft"
        draft.mkdir(parents=True)
        for file, data in files.items():
            (draft / file).write_bytes(data)
            sync_path(draft / file)
        publish(draft, self.folder / name)
        sync_path(self.folder.parent)
