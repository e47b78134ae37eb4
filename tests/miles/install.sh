#!/usr/bin/env bash
# Makes an environment in which a clone of Miles trains on a CPU (Linux x86_64, Python 3.11). Miles is not installed.
# Usage: install.sh [DIR [SGLANG_DIR]]. Then set ROLLOUT_MILES_PYTHON to DIR/bin/python.
# It borrows torch and SGLang from SGLANG_DIR, which deploy/sglang-cpu/install.sh makes if it is missing.
set -euo pipefail
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rollout-service
target=${1:-$cache/miles}
sglang=$(realpath -m "${2:-$cache/sglang-1.0.1}")
here=$(cd "$(dirname "$0")" && pwd)

packages_of() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

[ -f "$sglang/recipe" ] || "$here/../../deploy/sglang-cpu/install.sh" "$sglang"
recipe=$( (echo "$sglang"; cat "$0" "$here/requirements.txt" "$here"/shims/*.{py,pth}) | sha256sum)
if [ "$(cat "$target/recipe" 2>/dev/null)" = "$recipe" ]; then
  exit 0
fi

"$sglang/bin/python" -m venv "$target"
"$target/bin/pip" install --quiet --no-compile --no-deps -r "$here/requirements.txt"
# Unlike a plain path, addsitedir also runs that environment's own shims.
echo "import site; site.addsitedir('$(packages_of "$sglang")')" >"$(packages_of "$target")/borrowed_sglang.pth"
cp "$here"/shims/*.{py,pth} "$(packages_of "$target")"
env -u PYTHONDONTWRITEBYTECODE "$target/bin/python" -c 'import accelerate, polars, ray, sglang_router, wandb'
echo "$recipe" >"$target/recipe"
