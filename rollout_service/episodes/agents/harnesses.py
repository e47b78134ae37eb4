"""Presets for the known harnesses: the command and variables that make each call only its episode's routes."""

import json
from typing import NamedTuple

from rollout_service.config.players import HarnessName


class Harness(NamedTuple):
    """How to start one harness, with `{url}`, `{key}` and `{context}` still to be filled in.

    The prompt goes to standard input, unless a word has `{prompt}`.
    """

    program: str
    words: list[str]
    variables: dict[str, str]
    own_prefixes: tuple[str, ...]  # of the variables with which a user's shell could point it elsewhere


_CODEX_SETTINGS = (
    'model="policy"',
    'model_provider="policy"',
    'model_providers.policy={name="policy", base_url="{url}/v1", env_key="OPENAI_API_KEY", wire_api="responses"}',
    "model_context_window={context}",  # or it gives up on a full context, and does not compact it
    "allow_login_shell=false",  # which would reset PATH, and lose a virtual environment
    'approval_policy="never"',
    'web_search="disabled"',
    "check_for_update_on_startup=false",
    "features.plugins=false",  # or it fetches a list of them from GitHub
    "analytics.enabled=false",
    "feedback.enabled=false",
)
_OPENCODE_SETTINGS = {
    "autoupdate": False,
    "share": "disabled",
    "model": "policy/policy",
    "permission": {"bash": "allow", "edit": "allow", "external_directory": "allow", "webfetch": "deny"},
    "provider": {
        "policy": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "{url}/v1", "apiKey": "{key}"},
            "models": {"policy": {}},
        }
    },
}


def _on(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "1")


HARNESSES: dict[HarnessName, Harness] = {
    "claude_code": Harness(
        program="claude",
        words=["--print", "--allowedTools", "Bash,Read,Edit,Write", "--disallowedTools", "WebFetch,WebSearch"],
        variables=_on("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DO_NOT_TRACK")
        | _on("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"),
        own_prefixes=("ANTHROPIC_", "CLAUDE", "OTEL_"),
    ),
    "codex": Harness(
        program="codex",
        # Its own sandbox cannot be nested in ours.
        words=[
            "exec",
            "--skip-git-repo-check",
            "--sandbox=danger-full-access",
            *(f"--config={each}" for each in _CODEX_SETTINGS),
            "-",
        ],
        variables={},
        own_prefixes=("OPENAI_", "CODEX_", "OTEL_"),
    ),
    "opencode": Harness(
        program="opencode",
        words=["run", "--title", "task"],  # without a title, it asks the model for one
        variables={"OPENCODE_CONFIG_CONTENT": json.dumps(_OPENCODE_SETTINGS), "npm_config_offline": "true"}
        | _on(
            *(f"OPENCODE_DISABLE_{each}" for each in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"))
        ),
        own_prefixes=("OPENCODE_", "OTEL_"),
    ),
    "mini_swe_agent": Harness(
        program="mini",
        words=["--model=openai/policy", "--yolo", "--exit-immediately", "--task={prompt}"],
        variables={
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        own_prefixes=("OPENAI_", "MSWEA_", "LITELLM_"),
    ),
}
