"""The settings with their sources, changes to them, and JSON Schemas of the files that people write."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from acc_ray.config.editing import nested, with_key, without_key
from acc_ray.config.files import mapping_in, read_text
from acc_ray.config.layers import PROFILES, Layer, flattened, layer_of, layers_of, profiles_in, settings_of
from acc_ray.config.project import Project, checked_collective, config_path
from acc_ray.config.role_files import RoleFile
from acc_ray.config.settings import Settings
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.golden import Golden
from acc_ray.core.plans import Plan
from acc_ray.core.spec import Spec
from acc_ray.core.values import Json, JsonObject, map_text
from acc_ray.journal.home import write_named

SCHEMAS: dict[str, type[Spec]] = {"config": Settings, "role": RoleFile, "plan": Plan, "eval": Golden}
DEFAULT = "default"
_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*):\S*@|(password=)[^\s&]+|((?:nats|tls|wss?)://)[^:/@\s]+(?=@)")


@dataclass(frozen=True)
class Setting:
    key: str
    value: Json
    source: str


def settings(prefix: str = "") -> list[Setting]:
    """All, or one key or section. Passwords are left out."""
    found = [*_all(project := Project.load())]
    if chosen := [each for each in found if f"{each.key}.".startswith(f"{prefix}.") or not prefix]:
        return chosen
    raise NotFound(f"{project.config.name} has no key {prefix!r}. {suggest(prefix, (each.key for each in found))}")


def change(key: str, written: str | None) -> Path:
    """In the profile if one is chosen, and else in the configuration. None takes the key out."""
    config, path, name = config_path(None), key.split("."), os.environ.get("ACC_PROFILE")
    if name and not re.fullmatch(r"[\w-]+", name):
        raise BadInput(f"{name!r:.60} cannot name a profile. Use letters, digits, - and _.")
    file = profiles_in(config.parent).get(name, config.parent / PROFILES / f"{name}.yaml") if name else config
    before = dict(flattened(mapping_in(read_text(file), file))) if file.exists() else {}
    raw = file.read_bytes().decode() if file.exists() else ""
    text = raw.removeprefix("\ufeff")
    if written is None:
        if (new := without_key(text, path)) == text:
            raise NotFound(f"{file} does not set {key}. {suggest(key, before) if before else ''}".strip())
        wanted = JsonObject()
    else:
        new, wanted = _setting(file, text, path, written)
    after = {name: value for name, value in flattened(mapping_in(new, file)) if value != {}}
    others = {
        k: v for k, v in before.items() if v != {} and not (f"{k}.".startswith(f"{key}.") or key.startswith(f"{k}."))
    }
    if after != others | wanted:
        raise BadInput(f"{key} cannot be changed alone in {file}, as where it has an alias. Edit the file.")
    file.parent.mkdir(exist_ok=True)
    mode = file.stat().st_mode if file.exists() else 0o644
    write_named(file.resolve(), (raw[: len(raw) - len(text)] + new).encode())
    file.chmod(mode)
    return file


def schema_of(kind: str) -> JsonObject:
    if kind not in SCHEMAS:
        raise NotFound(f"There is no schema {kind!r}. {suggest(kind, SCHEMAS)}")
    schema = SCHEMAS[kind].model_json_schema()
    schema["title"] = f"acc-ray {kind}"
    if kind == "role":  # its name is its folder's, and ACC wraps it
        schema["required"], schema["properties"]["role_definition"] = [], {"$ref": "#"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def _setting(file: Path, text: str, path: list[str], written: str) -> tuple[str, JsonObject]:
    """The value is read as YAML if the key takes that, and else as text."""
    readings: list[Json] = [written]
    with suppress(BadInput, KeyError):
        if not isinstance(value := mapping_in(f"value: {written}", file)["value"], str | date) and " #" not in written:
            readings.insert(0, value)
    if _PASSWORD.search(written):
        raise BadInput("That holds a password, which would be in the file. Leave it out, or set a variable.")
    problems = []
    for value in readings:
        try:
            found, _ = settings_of([layer_of(file, mapping_in(new := with_key(text, path, value), file))])
            checked_collective(found.agent.collective_id or DEFAULT)
            for key in found.role_definition.keys() - RoleFile.model_fields.keys() - RoleFile.unused_keys:
                raise BadInput(f"role_definition has no key {key!r}. {suggest(key, RoleFile.model_fields)}")
            return new, {key: each for key, each in flattened(nested(path, value)) if each != {}}
        except BadInput as error:
            problems.append(f"{error} Nothing was changed.")
    raise BadInput(problems[0])


def _all(project: Project) -> Iterator[Setting]:
    given: dict[str, Layer] = {}
    for layer in layers_of(project.config, must_exist=False):
        given |= {key: layer for key, _ in flattened(layer.given)}
    values = project.settings.model_dump(mode="json")
    values["agent"]["collective_id"], values["llm"]["backend"] = project.collective(None), project.settings.llm.chosen
    sources = {key: layer.source_of(key).removeprefix(f"{project.folder}/") for key, layer in given.items()}
    for key, value in flattened(values):
        source = sources.get(key, DEFAULT)
        yield Setting(key, map_text(lambda text: _PASSWORD.sub(_hidden, text), value), source)


def _hidden(found: re.Match[str]) -> str:
    return f"{lead}***" if (lead := found[2] or found[3]) else f"{found[1]}:***@"
