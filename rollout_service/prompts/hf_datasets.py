"""Prompts from Hugging Face `datasets`: a hub id, a folder of data files, or one that `save_to_disk` wrote."""

from collections.abc import Sized
from pathlib import Path
from typing import Any

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError, describe
from rollout_service.prompts.fields import Records, key_column, normalize
from rollout_service.prompts.images import image_field_names
from rollout_service.prompts.sizes import Allowance

_SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")  # it writes the first for several splits, the second for one


def load_split(source: PromptsConfig) -> Any:
    """Returns one split of `source.dataset`, with plain Python values, whatever format it was saved with."""
    import datasets

    name = source.dataset or ""
    split = source.split or "train"
    datasets.disable_progress_bars()
    if not any(Path(name, file).exists() for file in _SAVE_TO_DISK_FILES):
        return datasets.load_dataset(name, split=split, **source.args).with_format(None)
    rows = datasets.load_from_disk(name)
    if isinstance(rows, dict) and split not in rows:
        raise LookupError(f"it has no split {split!r}, only {', '.join(rows)}")
    return (rows[split] if isinstance(rows, dict) else rows).with_format(None)


def read_records(source: PromptsConfig, *, shows_images: bool) -> Records:
    """Yields a dataset's records. Images that the model is not shown lose their bytes, which each group would carry."""
    try:
        import datasets
    except ImportError:
        raise ConfigError("prompts: `dataset` needs the extra rollout-service[datasets].") from None
    from rollout_service.prompts.arrow_values import as_written

    try:
        records = load_split(source)
        if isinstance(records, Sized):
            Allowance().spend(Path(source.dataset or ""), min(len(records), source.limit or len(records)))
        shown = {*map(normalize, [*image_field_names(source), key_column(source)])} if shows_images else set()
        features = records.info.features or {}
        with_images = [name for name, feature in features.items() if _keep_encoded(feature, datasets.Image)]
        unshown = [name for name in with_images if normalize(name) not in shown]
        if features:  # a stream may not know its types
            records = as_written(records, records.features.arrow_schema, encoding=None)
        for number, record in enumerate(records, 1):
            yield f"row {number}", record | {name: _without_bytes(record[name]) for name in unshown}
    except Exception as error:
        raise ConfigError(f"Cannot read the dataset {source.dataset}: {describe(error)}") from None


def _keep_encoded(feature: Any, image_type: type[Any]) -> bool:
    """Turns off decoding for every image in a feature, without a copy. Returns whether it has any image."""
    if isinstance(feature, image_type):
        feature.decode = False
        return True
    if isinstance(feature, dict | list):
        parts = feature.values() if isinstance(feature, dict) else feature
        return sum(_keep_encoded(each, image_type) for each in parts) > 0
    return hasattr(feature, "feature") and _keep_encoded(feature.feature, image_type)  # any kind of list


def _without_bytes(value: object) -> object:
    if isinstance(value, dict):
        return {key: None if key == "bytes" else _without_bytes(each) for key, each in value.items()}
    return list(map(_without_bytes, value)) if isinstance(value, list) else value
