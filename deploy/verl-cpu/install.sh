#!/usr/bin/env bash
# Makes an environment in which verl's real, unpatched trainer runs on a CPU, with our client (Linux, Python 3.11).
# Usage: install.sh DIR. Then add the lines of overrides.txt to a command of DIR/bin/python -m verl.trainer.main_ppo.
set -euo pipefail
target=${1:?usage: install.sh DIR}
here=$(cd "$(dirname "$0")" && pwd)

recipe=$(cd "$here" && find . -type f -not -name '*.pyc' | sort | xargs cat | sha256sum)
if [ "$(cat "$target/recipe" 2>/dev/null)" != "$recipe" ]; then
  "${PYTHON:-python3}" -m venv "$target"
  "$target/bin/pip" install --quiet --no-compile --no-deps -r "$here/requirements.txt"
  "$target/bin/pip" install --quiet --no-compile --no-warn-conflicts torch==2.13.0
  cp -r "$here/plugin/." "$("$target/bin/python" -c 'import site; print(site.getsitepackages()[0])')"
  env -u PYTHONDONTWRITEBYTECODE "$target/bin/python" -W ignore -c 'import verl.trainer.ppo.v1'
  echo "$recipe" >"$target/recipe"
fi
# Each time, since the client's source changes more often than the recipe.
"$target/bin/pip" install --quiet --no-deps --force-reinstall "$here/../client"
