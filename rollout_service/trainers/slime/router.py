"""Asks the trainer's router for its engines, and an engine for the label of its weights."""

import json
import re
import urllib.request
from typing import Any

from rollout_service import ServiceUnavailable
from rollout_service.config.engines.kinds import kinds
from rollout_service.engines.api import Keys
from rollout_service.errors import describe

_HTTP_TIMEOUT_SECONDS = 60


def engines_behind(router: str) -> list[str]:
    """Returns the URLs of the engines behind the trainer's router, which lists them under one of two routes."""
    try:
        urls = [worker["url"] for worker in _get(f"{router}/workers")["workers"]]
    except (ServiceUnavailable, LookupError):
        urls = _get(f"{router}/list_workers")["urls"]
    return list(dict.fromkeys(re.sub(r"@\d+$", "", url) for url in urls))  # data-parallel attention adds @RANK


def label_at(engine: str) -> str:
    """Returns the `weight_version` that an engine reports."""
    return str(_get(f"{engine}/model_info").get("weight_version"))


def _get(url: str) -> dict[str, Any]:
    key = Keys.of(kinds()["sglang"]).api
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxies.open(request, timeout=_HTTP_TIMEOUT_SECONDS) as answer:
            return dict(json.load(answer))
    except (OSError, ValueError) as error:
        raise ServiceUnavailable(f"{url}: {describe(error)}") from None
