"""The entries of `prompts` and `evaluations`."""

import functools
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainSerializer, model_validator

from rollout_service.config.functions import RewardConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.values import Count, Listed, Number, ShortSection


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"there is no encoding {name!r}: give one such as cp1252, gbk or utf-16-le") from None
    return name


@functools.cache  # a label is asked for with every group
def _stem(path: str | Path) -> str:
    """Returns a file's stem, or a pattern's last name before its wildcard: `train` for `train-*` and `train/*`."""
    fixed, *rest = re.split(r"[*?]", str(path), maxsplit=1)
    if rest:
        path = re.sub(r"([-_ ]+[0-9]*)?(\[[^/]*)?$", "", fixed)
    return Path(path).name.lstrip(".").split(".")[0]


def _given(sampling: SamplingConfig) -> dict[str, Any]:
    return sampling.model_dump(exclude_unset=True)


class PromptsConfig(ShortSection):
    """One set of prompts: where its rows come from, and how they become text."""

    main_key = "path"
    path: Path | None = None
    task: Literal["arithmetic", "letter_counting"] | None = None
    dataset: str | None = None
    reasoning_gym: str | None = None
    args: dict[str, Any] = {}
    limit: Count | None = None
    split: str | None = None
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    name: str | None = None
    weight: Annotated[Number, Field(ge=0)] | None = None
    prompt_field: str = "prompt"
    answer_field: str | None = None
    image_field: str | Literal[False] | None = None
    max_pixels: Count | None = None
    template: str | None = None
    system_prompt: str | None = None
    assistant_prefix: str | None = None
    chat: bool | None = None
    chat_template_args: dict[str, Any] = {}
    max_tokens: Count | None = None
    sampling: Annotated[SamplingConfig, PlainSerializer(_given)] = SamplingConfig()  # only the keys that are given
    rewards: Annotated[list[RewardConfig], Listed] = []  # `Config` moves them to its own

    @property
    def label(self) -> str:
        """The set's name in prompt ids, metrics and a reward's `sets`."""
        stem = _stem(self.path or self.dataset or "")
        return self.name or self.task or self.reasoning_gym or stem or "prompts"

    def sampling_over(self, shared: SamplingConfig) -> SamplingConfig:
        """Returns the run's `sampling`, with this set's keys in place of its own."""
        return shared.model_copy(update=_given(self.sampling))

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.task, self.dataset, self.reasoning_gym)) != 1:
            raise ValueError(
                "give one of path (a file), task (arithmetic or letter_counting), dataset or reasoning_gym"
            )
        if self.path and self.split:
            raise ValueError("split is for tasks and datasets; choose files with a pattern, as in data/train*")
        if self.encoding and not self.path:
            raise ValueError("encoding is for a path; a dataset of text files takes it in args")
        if not self.dataset and self.split not in (None, "train", "test"):
            raise ValueError("a task's split is train or test")
        if self.args and (self.path or self.task):
            raise ValueError("args are for a dataset or a reasoning_gym task")
        if any(reward.sets for reward in self.rewards):
            raise ValueError("its own rewards are for this set alone: remove their `sets`")
        return self


class EvaluationConfig(PromptsConfig):
    """A held-out set."""

    samples: Count = 1
    temperature: Annotated[Number, Field(ge=0)] | None = None
    every: Count | None = None
    pass_score: str | None = None

    def sampling_over(self, shared: SamplingConfig) -> SamplingConfig:
        temperature = {} if self.temperature is None else {"temperature": self.temperature}
        return super().sampling_over(shared).model_copy(update={"routed_experts": False, **temperature})

    @model_validator(mode="after")
    def _sampling_applies(self) -> Self:
        if self.temperature is not None and "temperature" in self.sampling.model_fields_set:
            raise ValueError("give either temperature or sampling.temperature")
        if self.sampling.routed_experts:
            raise ValueError("no trainer gets an evaluation's samples: remove its sampling.routed_experts")
        return self
