"""Checks that another model, such as a teacher, gives the policy's tokens the same ids. It may have more."""

from pathlib import Path

from rollout_service.model.files import end_ids_of
from rollout_service.model.tokenizer import load_tokenizer

_PROBED_TOKENS = 512  # of the ordinary ones, evenly spread


def difference_from(policy_folder: str, other_folder: str) -> str | None:
    """Describes the first of the policy's tokens that has another id, or none, in the other tokenizer, if any does."""
    theirs = load_tokenizer(other_folder).get_vocab()
    for token, number in sorted(load_tokenizer(policy_folder).get_vocab().items(), key=lambda pair: pair[1]):
        if theirs.get(token) != number:
            return describe_difference(token, number, theirs.get(token, "no id"))
    return None


def end_tokens_of(folder: str) -> dict[int, str]:
    """Returns the tokens that end a model's response, by id, from its config files and its tokenizer."""
    tokenizer = load_tokenizer(folder)
    ids = end_ids_of(Path(folder)).union(() if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])
    return {token: str(tokenizer.decode([token])) for token in sorted(ids)}


def probes_of(policy_folder: str) -> dict[str, int]:
    """Returns single-token texts and their ids, for testing a remote tokenizer. They sample the whole vocabulary.

    Every added token that encodes back to itself is among them.
    """
    tokenizer = load_tokenizer(policy_folder)
    numbers = {*range(0, len(tokenizer), max(len(tokenizer) // _PROBED_TOKENS, 1)), *tokenizer.added_tokens_decoder}
    texts = {str(tokenizer.decode([number])): number for number in sorted(numbers)}
    return {text: n for text, n in texts.items() if tokenizer.encode(text, add_special_tokens=False) == [n]}


def describe_difference(token: str, ours: int, theirs: object) -> str:
    """Returns the error message for a token whose id differs between the policy and another model."""
    return f"it has another vocabulary than the policy: {token!r} is {ours} for the policy, and {theirs} for it"
