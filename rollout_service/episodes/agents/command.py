"""Runs an agent that is a command or a harness, and passes it the row in its arguments or its standard input."""

import os
import re
import shutil
import signal

import msgspec

from rollout_service import wire
from rollout_service.config.players import AgentConfig
from rollout_service.episodes.agents.function import Access, AgentResult
from rollout_service.episodes.agents.harnesses import HARNESSES
from rollout_service.errors import ConfigError
from rollout_service.prompts.fields import field_in
from rollout_service.prompts.values import BadRow
from rollout_service.records import Message
from rollout_service.sandbox.programs import module_of
from rollout_service.sandbox.tasks import is_code
from rollout_service.sandbox.workspace import Workspace, started

MAX_WORD_BYTES = 2**17 - 1  # Linux's limit for one argument


def commands_of(entry: AgentConfig) -> list[list[str]]:
    """Returns the agent's command with its placeholders, if it has one. `command` replaces a harness's program."""
    if entry.harness:
        harness = HARNESSES[entry.harness]
        return [[*(entry.command or [harness.program]), *harness.words]]
    return [entry.command] if entry.command else []


class AgentCommand:
    """The command of an agent or a harness. The constructor checks it, and raises `ConfigError`."""

    def __init__(self, entry: AgentConfig) -> None:
        self._entry = entry
        [self._words] = commands_of(entry)
        self._harness = HARNESSES[entry.harness] if entry.harness else None
        names = ["prompt", *entry.fields, *(["url", "key", "context"] if self._harness else [])]
        self._placeholder = re.compile(rf"(?<!\$)\{{({'|'.join(map(re.escape, names))})\}}")
        self._takes_prompt = any("prompt" in self._placeholder.findall(word) for word in self._words)
        if isinstance(entry.sandbox, str) and not shutil.which(self._words[0]):  # a prefix has programs of its own
            setting = "command" if entry.command else "harness"
            raise ConfigError(
                f"agent.{setting}: there is no program {self._words[0]!r}. Install it, or put it on PATH."
            )
        for index, word in enumerate(self._words):
            if is_code(self._words, index) and (found := self._placeholder.search(word)):
                raise ConfigError(
                    f"agent.command: {found[0]} would be run as code there. Give it as a word of its own, as in "
                    f'[sh, -c, \'my-agent "$1"\', sh, "{found[0]}"].'
                )

    def told_of(self, row: bytes, access: Access) -> tuple[list[str], str]:
        """Returns the command's words and its standard input for one row. Raises `BadRow`."""
        decoded = wire.decode_row(row)
        offered = {**decoded.metadata, "answer": decoded.answer}
        named = {name: field_in(offered, name, setting="agent.fields") for name in self._entry.fields}
        values = {
            name: value if isinstance(value, str) else msgspec.json.encode(value).decode()
            for name, value in named.items()
        }
        if self._harness:
            values |= {"url": access.url, "key": access.key, "context": str(access.context)}
        if self._takes_prompt or self._harness:
            values["prompt"] = _as_text(decoded.prompt)
        words = [self._placeholder.sub(lambda match: values[match[1]], word) for word in self._words]
        if any("\0" in word or len(word.encode()) > MAX_WORD_BYTES for word in words):
            raise BadRow("a word of a command cannot hold a NUL, or more than 128 KiB. Read standard input instead")
        if self._takes_prompt:
            return words, ""
        if self._harness:
            return words, values["prompt"]
        answer = {"answer": named.pop("answer")} if "answer" in named else {}
        told = {"prompt": decoded.prompt, **answer, "metadata": named, "seed": access.seed}
        return words, msgspec.json.encode(told).decode() + "\n"

    def __call__(self, access: Access, row: bytes) -> AgentResult:
        """Runs the command to its end. Call it in a process that plays no other episode. Raises `BadRow`."""
        assert access.workspace
        words, told = self.told_of(row, access)
        variables = access.variables()
        if self._harness:
            for name in os.environ.keys() - set(self._entry.env):
                if name.startswith(self._harness.own_prefixes):
                    del os.environ[name]
            for name, value in self._harness.variables.items():
                variables[name] = value.replace("{url}", access.url).replace("{key}", access.key)
        elif module_of(words):  # Python would have looked for it in the service's working directory
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
        with started(Workspace(access.workspace, variables, access.port), words, input=told, output=None) as process:
            returned = process.wait()
        code = access.workspace.confinement.code_of(returned)
        # A SIGTERM inside a sandbox is the policy's. A SIGKILL there may be the kernel's, for want of memory.
        return AgentResult(code=code, killed=code == -signal.SIGKILL or returned == -signal.SIGTERM)


def _as_text(prompt: str | list[Message]) -> str:
    if isinstance(prompt, str):
        return prompt
    if not all(message["role"] in ("system", "user") and isinstance(message["content"], str) for message in prompt):
        raise BadRow("the command takes its prompt as text, and this one has images or earlier turns")
    return "\n\n".join(message["content"] for message in prompt)
