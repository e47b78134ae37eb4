"""`token_logprobs`: the forward pass of a trainer, on the tensors of a batch and an unmodified transformers model."""
