"""MCP servers that run in an episode's sandbox, as commands do when the environment has a `workspace`."""

from rollout_service.config.players import EnvironmentConfig, McpConfig
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.episodes.environments.job import ServerTrial, environment_pool
from rollout_service.errors import ConfigError, InfrastructureError
from rollout_service.sandbox.workspaces import Workspaces


def confined_commands(entry: EnvironmentConfig) -> list[list[str]]:
    """The commands of those servers."""
    servers = [each.mcp for each in entry.tools if isinstance(each, McpConfig)]
    return [server for server in servers if isinstance(server, list)] if entry.workspace else []


async def try_confined_servers(config: Config, entry: EnvironmentConfig, row: bytes, source: PromptsConfig) -> None:
    """Starts those servers once, in this row's workspace, which they may need. Raises `ConfigError`."""
    if not (commands := confined_commands(entry)):
        return
    workspaces = Workspaces(config, entry)
    try:
        await workspaces.start(commands, takes_workspace=False)
        async with workspaces.open(row, source) as workspace:
            assert workspace
            pool = environment_pool(
                config, config.environment.index(entry), trial=ServerTrial(workspace=workspace.spec)
            )
            try:
                await pool.start()
            finally:
                pool.close()
    except InfrastructureError as error:
        raise ConfigError(f"environment: {error}.") from None
    finally:
        await workspaces.close()
