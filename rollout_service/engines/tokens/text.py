"""A response's text and stop strings, for when the server's own text is missing or covers only one segment."""

import bisect
from collections.abc import Callable

from rollout_service.config.sampling import SamplingConfig
from rollout_service.engines.responses import Response
from rollout_service.records import Ids


def decode_and_cut(whole: Response, sampling: SamplingConfig, decode: Callable[[Ids], str]) -> None:
    """Gives the response the text, and the end at a stop string, that one uninterrupted request would have had."""
    ids = whole.ids
    ends_in_a_stop_token = whole.finish_reason == "stop" and ids[-1] in sampling.stop_token_ids
    whole.text = decode(ids[:-1] if ends_in_a_stop_token else ids)
    stops_at = [whole.text.index(stop) for stop in sampling.stop if stop in whole.text]
    if not stops_at:
        return

    def has_stopped(length: int) -> bool:
        text = decode(ids[:length])
        return any(stop in text for stop in sampling.stop)

    whole.cut(bisect.bisect(range(len(ids) + 1), False, key=has_stopped))
    whole.text = whole.text[: min(stops_at)]
    whole.finish_reason = "stop"


def has_text(response: Response, sampling: SamplingConfig, decode: Callable[[Ids], str]) -> bool:
    """Whether the ids have whole characters before the stop, so that an empty text from the server is wrong."""
    text = decode(response.ids)
    ends = [text.index(stop) for stop in sampling.stop if stop in text]
    if ends:
        text = text[: min(ends)]
    elif response.finish_reason == "stop":
        text = decode(response.ids[:-1])
    return bool(text.replace("\N{REPLACEMENT CHARACTER}", "").strip())
