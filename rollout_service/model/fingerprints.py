"""Fingerprints of a model's files, which tell whether they have changed since a run began.

Journals store them, so a change to how one is taken would refuse their runs.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PIECES = 16  # of each file, at least
_PIECE_BYTES = 4096
_WATCHED_PIECES = 1024  # of all files together: enough to meet a change to one kind of layer
_WHOLE_BYTES = 2**26  # of all files together. A model this small is read whole
_MAX_HEADER_BYTES = 10**8  # safetensors' own limit
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_TOKENIZER_FILES = ("*.model", "*.tiktoken", "merges.txt", "vocab.*")  # what stands in for a tokenizer.json
_ENCODING = ("model", "normalizer", "pre_tokenizer", "post_processor", "decoder", "added_tokens")
_SETTINGS = (
    *("tokenizer_class", "legacy", "do_lower_case", "add_prefix_space", "add_bos_token", "add_eos_token"),
    *("bos_token", "eos_token", "additional_special_tokens", "extra_special_tokens", "split_special_tokens"),
)

FileFingerprints = tuple[tuple[str, str], ...]  # by name in the model's folder. That of an absent file is empty


def sampled_fingerprint(start: bytes, files: Iterable[Path], pieces: int = _PIECES) -> str:
    """Hashes `start` and evenly spaced pieces of each file, since reading all weights would take minutes."""
    digest = hashlib.sha256(start)
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for piece in range(pieces):
                file.seek(size * piece // pieces)
                digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()[:16]


def file_fingerprints(folder: Path, names: list[str]) -> FileFingerprints:
    """Returns a fingerprint for each named file, which is the same for a copy on another node.

    A small file is read whole. Of a large one, it reads evenly spaced pieces, and both ends of each tensor.
    """

    def of(path: Path) -> str:
        try:
            start = path.read_bytes() if path.stat().st_size <= _WHOLE_BYTES // len(names) else _tensor_ends(path)
            return sampled_fingerprint(start, [path], max(_WATCHED_PIECES // len(names), _PIECES))
        except FileNotFoundError:
            return ""

    return tuple((name, of(folder / name)) for name in names)


def tokenizer_fingerprint(folder: Path) -> str:
    """Hashes what decides a text's token ids. Formatting, padding and limits on length do not count."""
    whole = json_in(folder / "tokenizer.json")
    settings = json_in(folder / "special_tokens_map.json") | json_in(folder / "tokenizer_config.json")
    others = [] if whole else sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)})
    added = settings.get("added_tokens_decoder") or {}
    return fingerprint_of_json(
        [
            [whole.get(key) for key in _ENCODING],
            [settings.get(key) for key in _SETTINGS],
            {number: [token["content"], token.get("special")] for number, token in added.items()},
            [hashlib.sha256(path.read_bytes()).hexdigest() for path in others],
        ]
    )


def template_fingerprint(folder: Path) -> str:
    """Hashes the chat templates that the tokenizer loads, in whichever file they are."""
    main = folder / "chat_template.jinja"
    default = main.read_text() if main.exists() else json_in(folder / "tokenizer_config.json").get("chat_template")
    named = {path.name: path.read_text() for path in folder.glob("additional_chat_templates/*.jinja")}
    return fingerprint_of_json([default, named])


def fingerprint_of_json(value: object) -> str:
    """Hashes a value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _tensor_ends(path: Path) -> bytes:
    """Reads the bytes around each border between a safetensors file's tensors. Any other file gives nothing.

    Single experts are left to the evenly spaced pieces, since a model may have 100,000 of them.
    """
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length)) if length <= _MAX_HEADER_BYTES else {}
            spans = [header[name].get("data_offsets", ()) for name in header if not _ONE_EXPERT.search(name)]
            borders = sorted({8 + length + int(offset) for span in spans for offset in span})
        except (ValueError, TypeError, AttributeError):
            return b""
        return b"".join(os.pread(file.fileno(), _PIECE_BYTES, max(each - _PIECE_BYTES // 2, 0)) for each in borders)


def json_in(path: Path) -> dict[str, Any]:
    """Reads a JSON object from a file that a model may lack."""
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
