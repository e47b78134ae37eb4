"""`rollout-service view`: the status page, from a run folder alone."""

from pathlib import Path

from aiohttp import web

from rollout_service.config.schema import HttpConfig
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.reader import open_run
from rollout_service.protocol import token_from_environment
from rollout_service.server.answers import local_only
from rollout_service.server.overview import stored_overview
from rollout_service.server.routes import listen, url_of
from rollout_service.server.status_page import StatusPage


def view(run_dir: Path, http: HttpConfig) -> int:
    """Serves until it is interrupted. It writes nothing, so the run may be resumed meanwhile."""
    open_run(run_dir)  # which says why a folder has no history
    folder = HistoryFolder(run_dir)
    token = token_from_environment()
    application = web.Application(middlewares=local_only(http.host, token))
    application.add_routes(StatusPage(lambda: stored_overview(folder), folder).routes(token))
    with listen(http, token) as listener:
        print(f"Serving on {url_of(listener)}", flush=True)
        web.run_app(application, sock=listener, print=None, access_log=None, shutdown_timeout=0.2)
    return 0
