"""Prompts from Hugging Face `datasets`: a hub id, a folder of data files, or one that `save_to_disk` wrote."""

from pathlib import Path
from typing import Any

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError, describe
from rollout_service.prompts.fields import Records

_SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")  # it writes the first for several splits, the second for one


def read_records(source: PromptsConfig, *, first_release: bool) -> Records:
    """The rows of one split of `source.dataset`. `first_release` is as for `to_row`."""
    try:
        import datasets
    except ImportError:
        raise ConfigError("prompts: `dataset` needs the extra rollout-service[datasets].") from None
    from rollout_service.prompts.arrow_values import as_written

    name = source.dataset or ""
    split = source.split or "train"
    try:
        datasets.disable_progress_bars()
        if any(Path(name, file).exists() for file in _SAVE_TO_DISK_FILES):
            rows = datasets.load_from_disk(name)
            if isinstance(rows, dict):
                if split not in rows:
                    raise LookupError(f"it has no split {split!r}, only {', '.join(rows)}")
                rows = rows[split]
        else:
            rows = datasets.load_dataset(name, split=split, **source.args)
        records = rows.with_format(None)  # plain Python values, whatever format was saved
        _keep_images_encoded(records.info.features, datasets.Image)
        if rows.features and not first_release:  # a stream may not know its types
            records = as_written(records, rows.features.arrow_schema, encoding=None)
        for number, record in enumerate(records, 1):
            yield f"row {number}", record
    except Exception as error:
        raise ConfigError(f"Cannot read the dataset {name}: {describe(error)}") from None


def _keep_images_encoded(feature: Any, image_type: type[Any]) -> None:
    """Or each would be opened and decoded. Unlike a cast, this copies no data."""
    if isinstance(feature, image_type):
        feature.decode = False
    elif isinstance(feature, dict | list):
        for each in feature.values() if isinstance(feature, dict) else feature:
            _keep_images_encoded(each, image_type)
    elif hasattr(feature, "feature"):  # any kind of list
        _keep_images_encoded(feature.feature, image_type)
