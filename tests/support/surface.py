"""What programs can rely on, one fact a line. Each release's list is kept in tests/fixtures/surfaces."""

import inspect
import pkgutil
import re
import subprocess
import tempfile
import typing
from pathlib import Path

import msgspec
from prometheus_client.parser import text_string_to_metric_families

import rollout_service
from rollout_service import protocol
from rollout_service.config.functions import ADVANTAGE_RULES, AdvantageConfig
from rollout_service.config.schema import Config
from rollout_service.history.sample_table import EXPORT_SCHEMA
from tests.support import tiny
from tests.support.fake_engine import FakeEngine
from tests.support.services import BIN, ROOT, Service, attached, eventually

# Public, but not imported by the package itself.
ELSEWHERE = [
    "testing.check_engine",
    "trainers.slime.generate_rollout",
    "trainers.slime.sample_advantages",
    "trainers.trl.GRPOTrainer",
]
# Users are given these, and never make them.
HANDED_OUT = {
    "AsyncClient",
    "Batch",
    "Client",
    "Evaluation",
    "Group",
    "RunHistory",
    "Sample",
    "Status",
    "TokenSequence",
}


def surface(folder):
    facts = [*_python("", rollout_service), *_flags(), *_requests(), *_running_service(folder)]
    for name in ELSEWHERE:
        facts += _python(name, pkgutil.resolve_name(f"rollout_service.{name}"))
    schema = Config.model_json_schema()
    facts += _settings("", schema, schema["$defs"])
    facts += (f"choice advantage {AdvantageConfig.model_validate(rule).rule}" for rule in ADVANTAGE_RULES)
    facts += (f"column {column.name} {column.type}" for column in EXPORT_SCHEMA)
    return set(facts)


def breaks(released, present):
    """What is gone, and what a program must now give that it did not have to."""
    gone = {fact for fact in released - present if not fact.startswith("required ")}
    required = {fact for fact in present - released if fact.startswith("required ")}
    # A new function or section may have required parts. An old one may gain none.
    owners = {fact.split()[1] for fact in released if not fact.startswith(("setting ", "choice "))}
    # A setting that had no keys was no section, so a form of it that has keys is new.
    owners |= {fact.split()[1].rpartition(".")[0] or "." for fact in released if fact.startswith("setting ")}
    return sorted(gone | {fact for fact in required if fact.split()[1] in owners})


def _python(path, value):
    if path:
        yield f"name {path}"
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from _python(f"{path}.{name}".lstrip("."), getattr(value, name))
    elif inspect.isclass(value):
        yield from _class(path, value)
    elif inspect.isfunction(value):
        yield from _arguments(path, value)


def _class(path, kind):
    if issubclass(kind, Exception):
        yield from (f"base {path} {base.__name__}" for base in kind.__mro__[1:-2])
        return
    if path not in HANDED_OUT:
        yield from _arguments(path, kind)
    for name in [*inspect.get_annotations(kind), *vars(kind)]:
        if not name.startswith("_"):
            yield from _python(f"{path}.{name}", vars(kind).get(name))


def _arguments(path, function):
    if inspect.iscoroutinefunction(function):
        yield f"awaited {path}"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        yield f"argument {path} {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"position {path} {parameter.name} {position}"
        if parameter.default is not parameter.empty:
            yield f"default {path} {parameter.name} {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"required {path} {parameter.name}"


def _settings(path, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield f"setting {path or '.'}"
    yield from (f"choice {path} {choice}" for choice in schema.get("enum", []))
    yield from (f"required {path or '.'} {key}" for key in schema.get("required", []))
    for key, part in schema.get("properties", {}).items():
        yield from _settings(f"{path}.{key}".lstrip("."), part, definitions)
    for part in [*schema.get("anyOf", []), *schema.get("oneOf", []), schema.get("items")]:
        if part:
            yield from _settings(path, part, definitions)


def _flags():
    def help_of(*command):
        return subprocess.check_output([BIN / "rollout-service", *command, "--help"], text=True)

    for command in re.search(r"\{(.*?)\}", help_of())[1].split(","):
        usage = help_of(command).partition("\n\n")[0]
        yield f"command {command}"
        yield from (f"flag {command} {flag}" for flag in re.findall(r"--[\w-]+", usage))
        yield from (f"required {command} {flag}" for flag in re.findall(r"(?<!\[)--[\w-]+", usage))


def _requests():
    """Those that are private to the Python client too, since an old client may meet a new service."""
    calls = {f"/v1/call:{kind.__struct_config__.tag}": kind for kind in typing.get_args(protocol.AnyCall)}
    for name, kind in (calls | {"/v1/batch": protocol.PageQuery}).items():
        for field in msgspec.structs.fields(kind):
            yield f"field {name} {field.encode_name}"
            if field.required:
                yield f"required {name} {field.encode_name}"


def _running_service(folder):
    model = tiny.save_model(folder / "model", 0)
    held_out = {"path": str(folder / "train.jsonl"), "name": "held_out", "limit": 2}
    with (
        FakeEngine(model) as fake,
        Service(folder, model, engine=attached(fake), evaluations=[held_out], skipping=True) as service,
        service.connect() as client,
    ):
        yield from (f"stat {key}" for key in client.batch(0).stats)
        client.evaluate()
        eventually(lambda: any(key[0] == "rollout_evaluation_reward" for key in service.metrics()))
        yield from (f"health {key}" for key in service.health().keys() - {"code"})
        for family in text_string_to_metric_families(service.request("/metrics")[1].decode()):
            yield f"metric {family.name} {family.type}"
            yield from (f"label {family.name} {label}" for sample in family.samples for label in sample.labels)
        documented = re.findall(r"`(GET|POST) (/\S*)`", (ROOT / "docs/reference/http.md").read_text())
        for method, route in [("GET", "/"), ("GET", "/health"), ("GET", "/metrics"), *documented]:
            if service.request(route, b"{}" if method == "POST" else None)[0] not in (404, 405):
                yield f"route {method} {route}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(surface(Path(scratch))), sep="\n")
