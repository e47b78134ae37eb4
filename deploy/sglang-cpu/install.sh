#!/usr/bin/env bash
# Makes an environment in which the real, unpatched SGLang server runs on a CPU (Linux x86_64, Python 3.11).
# Usage: install.sh DIR [SGLANG_VERSION]. Then set engine.python to DIR/bin/python.
set -euo pipefail
target=${1:?usage: install.sh DIR [SGLANG_VERSION]}
version=${2:-1.0.1}
here=$(cd "$(dirname "$0")" && pwd)

recipe=$( (echo "$version"; cd "$here"; find . -type f -not -name '*.pyc' | sort | xargs cat) | sha256sum)
if [ "$(cat "$target/recipe" 2>/dev/null)" = "$recipe" ]; then
  exit 0
fi

"${PYTHON:-python3}" -m venv "$target"
"$target/bin/pip" install --quiet --no-compile --no-deps -r "$here/requirements.txt" "sglang==$version"
"$target/bin/pip" install --quiet --no-compile --no-warn-conflicts torch==2.13.0
cp -r "$here/shims/." "$("$target/bin/python" -c 'import site; print(site.getsitepackages()[0])')"
env -u PYTHONDONTWRITEBYTECODE "$target/bin/python" -c 'import sglang.launch_server, sgl_kernel'
echo "$recipe" >"$target/recipe"
