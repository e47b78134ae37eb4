"""Top-k and top-p, as SGLang applies them: both to the same, untruncated distribution."""

import torch


def truncated(logprobs: torch.Tensor, top_p: float, top_k: int | None) -> torch.Tensor:
    """Returns the log-probs that are sampled from, renormalized along the last dimension."""
    limit = top_k if top_k and top_k > 0 else None
    if top_p >= 1 and not limit:
        return logprobs
    values, order = logprobs.topk(min(limit or logprobs.shape[-1], logprobs.shape[-1]))
    before = values.exp().cumsum(-1) - values.exp()
    values = values.masked_fill(before > top_p, -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter(-1, order, values.log_softmax(-1))
