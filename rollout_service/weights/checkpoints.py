"""Checks new weights before an engine sees them.

SGLang takes a partial checkpoint without a word, and a wrong shape can kill it or leave it half updated.
"""

import hashlib
import os
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rollout_service.errors import WeightsRefused, describe
from rollout_service.model.files import cached_folder, folder_of, has_weights, read_config, weight_files

Shapes = dict[str, tuple[int, ...]]
# Older checkpoints hold buffers that newer code no longer saves.
_BUFFER = re.compile(r"\.(attn\.bias|masked_bias|rotary_emb\.inv_freq)$")
_HEAD = "lm_head.weight"  # where it is tied to the embeddings, a checkpoint may or may not have it


def fingerprint(folder: str) -> str:
    """Changes when the weights in a folder are rewritten or removed."""
    try:
        weights = weight_files(Path(folder)) or sorted(filter(Path.is_file, Path(folder).rglob("*")))
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # as from a malformed index
        files = []
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def modules_in(folder: str) -> list[str]:
    """The parts of a diffusers pipeline that have weights."""
    return sorted({file.parent.name for file in Path(folder).glob("*/*.safetensors")})


class Checker:
    """For engines that judge their own files. Each check raises `WeightsRefused`, and may block."""

    def __init__(self, model: str) -> None:
        self._model = model

    def check_folder(self, path: str) -> str:
        """Returns the folder's fingerprint."""
        if not os.path.isdir(path):
            raise WeightsRefused(f"There is no folder {path}. It must be visible to the service and to every engine.")
        before = fingerprint(path)  # so that a change during the check is noticed at the load
        self._check_files(path)
        return before

    def check_shapes(self, shapes: Shapes, where: str) -> None:
        """Refuses a tensor that the model has no place for."""

    def check_complete(self, shapes: Shapes, where: str) -> None:
        """Refuses an update that leaves out any of the model's tensors."""

    def _check_files(self, path: str) -> None:
        pass


class LanguageModelChecker(Checker):
    """Compares names and shapes with those of the starting model."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._expected: Shapes = {}

    def check_shapes(self, shapes: Shapes, where: str) -> None:
        expected = self._starting_shapes()
        if not expected:
            return
        for name, shape in _comparable(shapes).items():
            if name in expected and shape != expected[name]:
                raise WeightsRefused(f"{where}: {name} has the shape {list(shape)}, not {list(expected[name])}.")
            if name not in expected and name != _HEAD:
                raise WeightsRefused(f"{where}: the model has no tensor {name!r}. Use the names of its checkpoint.")

    def check_complete(self, shapes: Shapes, where: str) -> None:
        missing = self._starting_shapes().keys() - _comparable(shapes).keys()
        if read_config(folder_of(self._model, with_weights=False)).get("tie_word_embeddings"):
            missing.discard(_HEAD)
        if missing or not shapes:
            some = ", ".join(sorted(missing)[:3])
            raise WeightsRefused(f"{where} lacks {len(missing)} of the model's tensors: {some}...")

    def _check_files(self, path: str) -> None:
        try:
            config = read_config(Path(path))
            shapes = _shapes_in(Path(path))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
            raise WeightsRefused(f"{path} is not a whole checkpoint: {describe(error)}") from None
        if not shapes:
            raise WeightsRefused(f"{path} has no .safetensors weights. Save it with save_pretrained().")
        ours = read_config(folder_of(self._model, with_weights=False))
        if config.get("model_type") != ours.get("model_type"):
            raise WeightsRefused(f"{path} holds a {config.get('model_type')} model, not a {ours.get('model_type')}.")
        self.check_shapes(shapes, path)
        self.check_complete(shapes, path)

    def _starting_shapes(self) -> Shapes:
        """Empty if they cannot be known: the engines are elsewhere, and the hub is out of reach."""
        if not self._expected:
            try:
                folder = folder_of(self._model, with_weights=False)
                self._expected = _comparable(_shapes_in(folder) if has_weights(folder) else self._shapes_on_the_hub())
            except Exception:
                return {}
        return self._expected

    def _shapes_on_the_hub(self) -> Shapes:
        if os.path.isdir(self._model):
            return {}
        from huggingface_hub import get_safetensors_metadata

        files = get_safetensors_metadata(self._model).files_metadata.values()
        return {name: tuple(tensor.shape) for file in files for name, tensor in file.tensors.items()}


class PipelineChecker(Checker):
    """Compares each module that a folder has with that of the starting diffusers pipeline."""

    def _check_files(self, path: str) -> None:
        modules = modules_in(path)
        if not modules:
            raise WeightsRefused(f"{path} has no weights in a subfolder. Save the transformer in {path}/transformer.")
        for module in modules:
            try:
                given = _shapes_in(Path(path, module))
                expected = self._starting_shapes(module)
            except (OSError, ValueError, LookupError, SafetensorError) as error:
                raise WeightsRefused(f"{path}/{module} is not a whole checkpoint: {describe(error)}") from None
            odd = sorted({name for name, _ in given.items() ^ expected.items()})
            if expected and odd:
                raise WeightsRefused(
                    f"{path}/{module}: {len(odd)} tensors are missing, unknown or misshapen: {odd[0]}..."
                )

    def _starting_shapes(self, module: str) -> Shapes:
        """Empty if the starting pipeline is not on this machine."""
        folder = Path(self._model) if os.path.isdir(self._model) else cached_folder(self._model, "model_index.json")
        return _shapes_in(folder / module) if folder else {}


def _shapes_in(folder: Path) -> Shapes:
    shapes: Shapes = {}
    for path in weight_files(folder):
        with safe_open(path, "numpy") as file:
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    return shapes


def _comparable(shapes: Shapes) -> Shapes:
    # GPT-2's published files lack the prefix that save_pretrained gives them.
    return {name.removeprefix("transformer."): shape for name, shape in shapes.items() if not _BUFFER.search(name)}
