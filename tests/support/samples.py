from rollout_service import Sample

DEFAULTS = {"group_id": 0, "text": "", "finish_reason": "stop", "seed": 0, "reward": 0.0}


def sample_with(sequences, **fields):
    """A sample of these sequences, with a default for each field that a test does not care about."""
    return Sample(sequences=list(sequences), **DEFAULTS | {"scores": {}} | fields)
