"""`rollout-service view`, which serves the status page from a run folder alone."""

import sys
from pathlib import Path

from aiohttp import web

from rollout_service.config.schema import HttpConfig
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.reader import open_run
from rollout_service.protocol import token_from_environment
from rollout_service.server.credentials import Credentials
from rollout_service.server.overview import stored_overview
from rollout_service.server.routes import listen, url_of
from rollout_service.server.status_page import StatusPage


def view(run_dir: Path, http: HttpConfig) -> int:
    """Serves the page until it is interrupted. It writes nothing, so the run may be resumed meanwhile."""
    open_run(run_dir)  # which says why a folder has no history
    folder = HistoryFolder(run_dir)
    credentials = Credentials(token_from_environment())
    application = web.Application()
    application.add_routes(StatusPage(lambda: stored_overview(folder), folder).routes(credentials))
    with listen(http) as listener, credentials.published(listener):
        credentials.announce(url_of(listener), sys.stdout)
        web.run_app(application, sock=listener, print=None, access_log=None, shutdown_timeout=0.2)
    return 0
