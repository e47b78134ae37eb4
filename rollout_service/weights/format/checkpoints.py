"""Checks a folder of new weights before an engine sees it.

An engine may take a partial checkpoint without a word, be left half updated by a wrong shape, or die of a NaN.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from rollout_service.core.events import WeightsIdentity
from rollout_service.errors import WeightsRefused, describe
from rollout_service.model.files import cached_folder, folder_of, has_weights, read_config, weight_files, why_ambiguous
from rollout_service.weights.format.files import UNREADABLE, StoredTensor, checksums_of, tensors_in
from rollout_service.weights.format.layout import Layout, Shapes, digest_of


def fingerprint(folder: str) -> str:
    """A hash of the names, sizes and times of a folder's weight files, which changes when they are rewritten."""
    try:
        weights = weight_files(Path(folder)) or _files_under(folder)
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    except UNREADABLE:  # as from a malformed index
        files = []
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def modules_in(folder: str) -> list[str]:
    """The parts of a diffusers pipeline that have weights."""
    return sorted({file.parent.name for file in Path(folder).glob("*/*.safetensors")})


class Checker:
    """The checker for weights of an unknown format, which only hashes a folder's files. Its methods may block."""

    def __init__(self, model: str) -> None:
        self._model = model

    def check_folder(self, path: str) -> WeightsIdentity:
        """Checks a folder of new weights and returns what identifies them, or raises `WeightsRefused`."""
        if not os.path.isdir(path):
            raise WeightsRefused(f"There is no folder {path}. It must be visible to the service and to every engine.")
        contents = WeightsIdentity(fingerprint(path))  # first, so that a change during the check is noticed at the load
        self._check_files(path, contents)
        return contents

    def starting_digest(self) -> str:
        """The digest of the config's model, or empty if it cannot be compared with an update's."""
        return ""

    def _check_files(self, path: str, contents: WeightsIdentity) -> None:
        """Checks the folder's files, and fills in the digest and whether the weights are partial."""
        digest = hashlib.sha256()
        with _readable(path):
            for each in _files_under(path):
                with each.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        contents.digest = digest.hexdigest()[:16]


class LanguageModelChecker(Checker):
    """Checks that a language model's checkpoint has the starting model's names and shapes, and finite values."""

    _layout: Layout | None = None

    def layout(self) -> Layout:
        if not self._layout or not self._layout.shapes:
            folder = folder_of(self._model, with_weights=False)
            self._layout = Layout(json.loads((folder / "config.json").read_bytes()), self._starting_shapes(folder))
        return self._layout

    def starting_digest(self) -> str:
        folder = folder_of(self._model, with_weights=False)
        if not has_weights(folder):
            return ""
        with _readable(self._model):
            return self.layout().digest(checksums_of(tensors_in(weight_files(folder)), self._model))

    def _check_files(self, path: str, contents: WeightsIdentity) -> None:
        with _readable(path):
            if ambiguity := why_ambiguous(Path(path)):
                raise WeightsRefused(ambiguity)
            model_type = read_config(Path(path)).get("model_type")
            tensors = tensors_in(weight_files(Path(path)))
        if not tensors:
            raise WeightsRefused(f"{path} has no .safetensors weights. Save it with save_pretrained().")
        layout = self.layout()
        ours = layout.text_config.get("model_type")
        if model_type != ours:
            raise WeightsRefused(f"{path} holds a {model_type} model, not a {ours}.")
        layout.check_shapes(_shapes(tensors), path)
        contents.partial = layout.check_complete(tensors, path, needs_buffers=True)
        with _readable(path):
            contents.digest = layout.digest(checksums_of(tensors, path))

    def _starting_shapes(self, folder: Path) -> Shapes:
        from huggingface_hub import get_safetensors_metadata

        try:
            if has_weights(folder) or os.path.isdir(self._model):
                return _shapes(tensors_in(weight_files(folder)))
            files = get_safetensors_metadata(self._model).files_metadata.values()
        except Exception:
            return {}
        return {name: tuple(tensor.shape) for file in files for name, tensor in file.tensors.items()}


class PipelineChecker(Checker):
    """Checks that each module in a diffusers folder has the starting pipeline's shapes, and finite values."""

    def _check_files(self, path: str, contents: WeightsIdentity) -> None:
        modules = modules_in(path)
        if not modules:
            raise WeightsRefused(f"{path} has no weights in a subfolder. Save the transformer in {path}/transformer.")
        everything: dict[str, StoredTensor] = {}
        for module in modules:
            with _readable(f"{path}/{module}"):
                tensors = tensors_in(weight_files(Path(path, module)))
                expected = self._starting_shapes(module)
            odd = sorted({name for name, _ in _shapes(tensors).items() ^ expected.items()})
            if expected and odd:
                raise WeightsRefused(
                    f"{path}/{module}: {len(odd)} tensors are missing, unknown or misshapen: {odd[0]}..."
                )
            everything |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}
        with _readable(path):
            contents.digest = digest_of(checksums_of(everything, path))

    def _starting_shapes(self, module: str) -> Shapes:
        """The shapes of one module of the starting pipeline, or none if it is not on this machine."""
        folder = Path(self._model) if os.path.isdir(self._model) else cached_folder(self._model, "model_index.json")
        return _shapes(tensors_in(weight_files(folder / module))) if folder else {}


@contextlib.contextmanager
def _readable(path: str) -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise WeightsRefused(f"{path} is not a whole checkpoint: {describe(error)}") from None


def _files_under(folder: str) -> list[Path]:
    return sorted(filter(Path.is_file, Path(folder).rglob("*")))


def _shapes(tensors: dict[str, StoredTensor]) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items()}
