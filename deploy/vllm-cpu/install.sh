#!/usr/bin/env bash
# Makes an environment in which the real, unpatched vLLM server runs on a CPU (Linux x86_64, Python 3.11).
# Usage: install.sh DIR. Then set engine.python to DIR/bin/python.
set -euo pipefail
target=${1:?usage: install.sh DIR}
here=$(cd "$(dirname "$0")" && pwd)

recipe=$(cd "$here" && find . -type f -not -name '*.pyc' | sort | xargs cat | sha256sum)
if [ "$(cat "$target/recipe" 2>/dev/null)" = "$recipe" ]; then
  exit 0
fi

"${PYTHON:-python3}" -m venv "$target"
"$target/bin/pip" install --quiet --no-compile --no-deps -r "$here/requirements.txt"
"$target/bin/pip" install --quiet --no-compile --no-warn-conflicts torch==2.13.0
packages=$("$target/bin/python" -c 'import site; print(site.getsitepackages()[0])')
cp -r "$here/plugin/." "$packages"
# vLLM logs harmless errors about torchcodec and Triton, so its output is shown only if the import fails.
output=$(env -u PYTHONDONTWRITEBYTECODE "$target/bin/python" -c 'import vllm.entrypoints.cli.serve' 2>&1) || {
  echo "$output" >&2
  exit 1
}
echo "$recipe" >"$target/recipe"
