"""Which environment variables reach users' code."""

import pytest

from rollout_service import ConfigError
from rollout_service.usercode.variables import OUR_SECRETS, check_allowed, without_secrets

SECRET = {
    **dict.fromkeys(["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "MYSQL_PWD", "gh_pat"], "x"),
    **dict.fromkeys(["SSH_AUTH_SOCK", "GOOGLE_APPLICATION_CREDENTIALS", "OPENAI_APIKEY", "SENTRY_DSN", "KEY2"], "x"),
    "DATABASE_URL": "postgres://me:made-up@db/x",
    "HOOK": "http://127.0.0.1/?token=made-up",
    "MINE": "sk-made-up-0123456789",
    "JUDGE_KEY": "made-up-0123456789",
    "COPY": '{"judge": "made-up-0123456789"}',
}
PLAIN = {
    **dict.fromkeys(
        ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PWD", "PYTHONPATH", "GIT_AUTHOR_NAME", "BYPASS_CACHE"], "x"
    ),
    "HTTP_PROXY": "http://proxy:3128",
}


def test_what_looks_secret_is_withheld_unless_it_is_named(monkeypatch):
    for name, value in (SECRET | PLAIN | dict.fromkeys(OUR_SECRETS, "x")).items():
        monkeypatch.setenv(name, value)
    assert without_secrets([]).keys() & {*SECRET, *PLAIN, *OUR_SECRETS} == PLAIN.keys()
    assert without_secrets(["HF_TOKEN", "SGLANG_API_KEY"]).keys() & {*SECRET, *OUR_SECRETS} == {"HF_TOKEN"}


@pytest.mark.parametrize(("name", "cause"), [("ROLLOUT_SERVICE_TOKEN", "never given"), ("NOT_THERE", "is not set")])
def test_env_cannot_name_our_own_secrets_or_an_unset_variable(name, cause):
    with pytest.raises(ConfigError, match=cause):
        check_allowed([name])


async def test_a_reward_has_its_users_keys_and_none_of_ours(group_scorer_of, tmp_path, monkeypatch):
    for name in ("JUDGE_KEY", *OUR_SECRETS):
        monkeypatch.setenv(name, "made-up")
    (tmp_path / "mine.py").write_text(
        "import os\ndef names():\n"
        "    return {'reward': 0, 'seen': ' '.join(k for k, v in os.environ.items() if v == 'made-up')}"
    )
    [result] = await (await group_scorer_of("mine.py:names"))(["a"])
    assert result.notes == {"seen": "JUDGE_KEY"}
