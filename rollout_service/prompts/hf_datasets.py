"""Prompts from Hugging Face `datasets`: a hub id, a folder of data files, or one that `save_to_disk` wrote."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollout_service.config.schema import PromptsConfig
from rollout_service.errors import ConfigError, describe


def read_records(source: PromptsConfig) -> Iterator[tuple[str, Any]]:
    try:
        import datasets
    except ImportError:
        raise ConfigError("prompts: `dataset` needs the extra rollout-service[datasets].") from None
    name = source.dataset or ""
    split = source.split or "train"
    try:
        datasets.disable_progress_bars()
        if any(Path(name, file).exists() for file in ("dataset_dict.json", "state.json")):
            rows = datasets.load_from_disk(name)
            if isinstance(rows, dict) and split not in rows:
                raise LookupError(f"it has no split {split!r}, only {', '.join(rows)}")
            rows = rows[split] if isinstance(rows, dict) else rows
        else:
            rows = datasets.load_dataset(name, split=split, **source.args)
        for number, record in enumerate(rows.with_format(None), 1):
            yield f"row {number}", record
    except Exception as error:
        raise ConfigError(f"Cannot read the dataset {name}: {describe(error)}") from None
