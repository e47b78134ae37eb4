#!/usr/bin/env bash
# Submits a run to a Ray cluster, with the working directory, and follows it. The exit code is the job's.
# Usage: submit.sh CONFIG [key=value ...]. Ray reads RAY_API_SERVER_ADDRESS and RAY_AUTH_TOKEN.
set -euo pipefail
: "${1:?usage: submit.sh CONFIG [key=value ...]}"

# Secrets go in a file, since a command line is visible to every user of this machine.
settings=$(mktemp)
trap 'rm -f "$settings"' EXIT
python3 - >"$settings" <<'END'
import json, os
names = ("ROLLOUT_SERVICE_TOKEN", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "HF_TOKEN", "NCCL_CUMEM_ENABLE")
variables = {name: os.environ[name] for name in names if os.environ.get(name)}
print(json.dumps({"env_vars": variables, "excludes": [".git", ".venv", "runs"]}))
END

ray job submit --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" --working-dir . \
  --runtime-env "$settings" -- rollout-service run "$@"
