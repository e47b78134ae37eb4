import pytest
import torch

from rollout_service.cli import verify
from rollout_service.config.sampling import SamplingConfig


@pytest.mark.parametrize(("used", "is_advised"), [(1.0, True), (1.5, False)])
def test_the_engines_advice_is_for_log_probs_from_before_the_temperature(used, is_advised):
    logits = torch.arange(8.0)[None]
    reported = (logits / used).log_softmax(-1)
    conventions = {verify.AS_CONFIGURED: lambda each: each.log_softmax(-1)}
    conventions |= verify._conventions(SamplingConfig(temperature=0.5))
    gaps = {name: (each(logits / 0.5) - reported).abs()[0] for name, each in conventions.items()}
    cause = verify.misreading(gaps, "Unset it.")
    assert cause.startswith(f"temperature. The log-probs fit {used:g},")
    assert cause.endswith(" Unset it.") == is_advised
