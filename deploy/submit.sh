#!/usr/bin/env bash
# Submits a run to a Ray cluster, with the working directory, and follows it. The exit code is the job's.
# Usage: submit.sh CONFIG [key=value ...]. Ray reads RAY_API_SERVER_ADDRESS and RAY_AUTH_TOKEN.
# The job gets the keys that its config needs, and any further variables that SUBMIT_VARIABLES names.
set -euo pipefail
: "${1:?usage: submit.sh CONFIG [key=value ...]}"

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
python3 - "$folder" "$@" >"$folder/runtime_env.json" <<'END'
import contextlib, json, netrc, os, re, sys, urllib.parse
from pathlib import Path

folder, *words = sys.argv[1:]
files = [Path(word).read_text(errors="replace") for word in words if os.path.isfile(word)]
settings = re.sub(r"(?m)(^|\s)#.*", "", "\n".join([*files, *words]))

names = ["ROLLOUT_SERVICE_TOKEN", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "VLLM_API_KEY", "HF_TOKEN"]
names += re.findall(r"\w+", os.environ.get("SUBMIT_VARIABLES", ""))
for value in re.findall(r"""\b(?:token_variable|env)["']?\s*[:=]\s*(\[[^]]*]|(?:-\s+\S+\s*)+|["']?\w+)""", settings):
    names += re.findall(r"\w+", value)
if re.search(r"\bwandb\b", settings):
    names += ["WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE"]
    host = urllib.parse.urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with contextlib.suppress(OSError, KeyError, netrc.NetrcParseError):  # where `wandb login` keeps the key
        os.environ.setdefault("WANDB_API_KEY", netrc.netrc().hosts[host][2])

# Ray lists a job's variables and logs them, so they get only a one-time pad. The service undoes this.
plain = json.dumps({name: os.environ[name] for name in names if os.environ.get(name)}).encode()
pad = os.urandom(len(plain))
sealed = Path(folder, "rollout_job_secrets", "sealed")
sealed.parent.mkdir()
sealed.write_bytes(bytes(a ^ b for a, b in zip(plain, pad)))

variables = {name: os.environ[name] for name in ["NCCL_CUMEM_ENABLE"] if os.environ.get(name)}
variables["_ROLLOUT_SERVICE_PAD"] = pad.hex()
print(json.dumps({"env_vars": variables, "py_modules": [str(sealed.parent)], "excludes": [".git", ".venv", "/runs"]}))
END

ray job submit --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" --working-dir . \
  --runtime-env "$folder/runtime_env.json" -- rollout-service run "$@"
