"""What to tell the user about a key that its section does not have."""

import difflib
import re
import typing
from collections.abc import Collection

from pydantic import BaseModel

from rollout_service.config.engines.kinds import kinds, kinds_that
from rollout_service.config.schema import Config

Location = tuple[int | str, ...]  # of a setting, as Pydantic gives it

# How alike two keys must be, from 0 to 1, for one to be suggested for the other.
_ALIKE = 0.6
_VERY_ALIKE = 0.8
# Other trainers' names for the two limits. By their letters alone, they would be taken for each other.
_RESPONSE_LIMIT = re.compile(r"(rollout_)?max_(new|gen|generation|output|completion|response)_(tokens?|len|length)")
_PROMPT_LIMIT = re.compile(r"(rollout_)?max_(prompt|input)_(tokens?|len|length)")
_ANY_LIMIT = re.compile(r"max_?(tokens?|len|length)")
_SAMPLE_COUNT = re.compile(r"n|(n_|num_)?(samples|generations)(_per_prompt)?|group_size")
_PROMPT_SETS = ("prompts", "evaluations")
_FUNCTIONS = {"rewards", "filters", "advantage"}


def advice_for(location: Location) -> str:
    """Names the key that was probably meant, or else those that the section has."""
    key = str(location[-1]).strip().lower().replace("-", "_")
    section = location[:-1]
    siblings = keys_at(section)
    here = {name: dotted((*section, name)) for name in siblings}
    if key in here:
        return f"Did you mean {here[key]}?"
    if section[:1] == ("engine",) and len(section) == 2 and (able := kinds_that(lambda kind: key in kind.model_fields)):
        return f"It is not for this kind: remove it, or set engine.kind to {able}."
    if _FUNCTIONS.intersection(section):  # `model` or `temperature` would be a judge's, not the policy's
        if close := _closest(key, siblings, _VERY_ALIKE):
            return f"Did you mean {here[close]}?"
        return f"The keys here are {', '.join(siblings)}. The function's own go in {here['args']}."
    if meant := _by_meaning(key, section):
        return f"Did you mean {meant}?"
    paths = _elsewhere(section) | here
    if close := _closest(key, paths, _VERY_ALIKE) or _closest(key, siblings, _ALIKE):
        return f"Did you mean {paths[close]}?"
    return f"The keys here are {', '.join(siblings)}."


def dotted(location: Location) -> str:
    """Writes a location as a config's key, without the engine's kind that Pydantic puts after `engine`."""
    if location[:1] == ("engine",):
        location = ("engine", *location[2:])
    return ".".join(map(str, location))


def section_at(location: Location) -> type[BaseModel] | None:
    """Returns the class of the section at this location, or None for a plain value or an unknown key."""
    section: type[BaseModel] | None = Config
    for name in map(str, location):
        if section and not name.isdecimal():
            field = section.model_fields.get(name)
            section = _section_in(field.annotation) if field else kinds().get(name)
    return section


def keys_at(location: Location) -> list[str]:
    section = section_at(location)
    return list(section.model_fields) if section else []


def _by_meaning(key: str, section: Location) -> str | None:
    prompt_set = dotted(section[:2]) if section and section[0] in _PROMPT_SETS else None
    sampling = f"{prompt_set}.sampling" if prompt_set else "sampling"
    if _RESPONSE_LIMIT.fullmatch(key):
        return f"{sampling}.max_new_tokens"
    if prompt_set and key != "args" and key in keys_at(("sampling",)):
        return f"{sampling}.{key}"
    if _PROMPT_LIMIT.fullmatch(key):
        return f"{prompt_set or 'prompts.0'}.max_tokens"
    if _ANY_LIMIT.fullmatch(key) and prompt_set:
        return f"{sampling}.max_new_tokens, or {prompt_set}.max_tokens, which skips longer prompts"
    if _ANY_LIMIT.fullmatch(key) and section in ((), ("sampling",), ("batch",)):
        return "sampling.max_new_tokens"
    if _SAMPLE_COUNT.fullmatch(key):
        return f"{prompt_set}.samples" if section[:1] == ("evaluations",) else "batch.group_size"
    return None


def _closest(key: str, names: Collection[str], cutoff: float) -> str | None:
    """Returns the name that is most like the key, if any is close. A minimum is never a typo for a maximum."""
    candidates = [name for name in names if key.startswith("min_") == name.startswith("min_")]
    return next(iter(difflib.get_close_matches(key, candidates, n=1, cutoff=cutoff)), None)


def _elsewhere(section: Location) -> dict[str, str]:
    """Returns the paths of other sections' keys, less words such as `name` whose meaning depends on the section."""
    paths: dict[str, list[str]] = {}
    for other, field in Config.model_fields.items():
        prefix = f"{other}.0" if typing.get_origin(field.annotation) is list else other
        for name in keys_at((other,)):
            has_one_meaning = "_" in name or (other in ("sampling", "batch") and name != "args")
            is_repeated = other in ("evaluations", "teachers") and name in paths  # of an earlier section
            if (has_one_meaning or not section) and not is_repeated and name != "max_tokens":
                paths.setdefault(name, []).append(f"{prefix}.{name}")
    return {name: " or ".join(each) for name, each in paths.items()} | {name: name for name in Config.model_fields}


def _section_in(annotation: object) -> type[BaseModel] | None:
    """Returns the section class in a field's type. For a list, an optional or a union, it takes the first member."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    inner = typing.get_args(annotation)
    return _section_in(inner[0]) if inner else None
