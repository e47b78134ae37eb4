"""The variables that `deploy/submit.sh` sends with a Ray job.

Ray lists a job's variables, and writes them to its logs. So the script sends them in a file that is encrypted with a
one-time pad, and the job's variable holds only the pad.
"""

import json
import os
import sys
from pathlib import Path

from rollout_service.errors import ConfigError

PAD_VARIABLE = "_ROLLOUT_SERVICE_PAD"
_FILE = "rollout_job_secrets/sealed"  # in `py_modules`, whose folders Ray puts on the import path of every process


def unseal() -> None:
    """Sets the job's variables in this process, if it has been sent any."""
    if not (pad := os.environ.pop(PAD_VARIABLE, None)):
        return
    file = next((Path(folder, _FILE) for folder in sys.path if Path(folder, _FILE).is_file()), None)
    if not file:
        raise ConfigError(f"{PAD_VARIABLE} is set, but Ray has not brought {_FILE}. Submit with deploy/submit.sh.")
    plain = bytes(a ^ b for a, b in zip(file.read_bytes(), bytes.fromhex(pad), strict=True))
    os.environ.update(json.loads(plain))
