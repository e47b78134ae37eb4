import sys

from rollout_service.cli.main import main

sys.exit(main())
