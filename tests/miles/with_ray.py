"""`python -m tests.miles.with_ray SCRIPT FLAGS` runs one of Miles's scripts on a private Ray that claims GPUs.

Ray keeps its files in TMPDIR, which must be a folder for this run alone.
"""

import runpy
import sys
import tempfile
from pathlib import Path

from rollout_service.actors import ray_environment

if __name__ == "__main__":
    ray_environment.confine()
    import ray

    folder = tempfile.gettempdir()
    with ray_environment.private_home(Path(folder)):
        resources = {"num_cpus": 8, "num_gpus": 3, "object_store_memory": 2**28}
        ray.init("local", include_dashboard=False, _temp_dir=folder, **resources)
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
