"""`python -m rollout_service.cli`, which is how `launch` starts a service."""

import sys

from rollout_service.cli.main import main

sys.exit(main())
