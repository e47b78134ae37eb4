"""The `sampling` section."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rollout_service.config.values import Count, Listed, Natural, Number, Section


class SamplingConfig(Section):
    temperature: Annotated[Number, Field(ge=0)] = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Count | None, BeforeValidator(lambda k: None if k in (-1, 0) else k)] = None
    max_new_tokens: Count = 1024
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Listed] = []
    stop_token_ids: list[Natural] = []
    keep_stop_text: bool = False
    keep_special_tokens: bool = False
    routed_experts: bool = False
    args: dict[str, Any] = {}

    @property
    def truncates(self) -> bool:
        """Whether tokens are drawn from a distribution that top-p or top-k has cut down."""
        return self.temperature > 0 and (self.top_p < 1 or self.top_k is not None)
