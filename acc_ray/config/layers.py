"""The sources of the settings, from the weakest to the strongest."""

import os
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from acc_ray.config.environment import overrides, variable_of
from acc_ray.config.files import merged, read_mapping
from acc_ray.config.settings import Settings, keys
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.values import Json, JsonObject

COLLECTIVE_FILE, PROFILES, ENVIRONMENT = "collective.yaml", "profiles", "An ACC_* variable"
_OF_NO_EFFECT = keys("worker_pool heartbeat_interval_seconds managed_sub_collectives")


class Layer(NamedTuple):
    source: str
    given: JsonObject
    unused: Sequence[str] = ()

    def source_of(self, key: str) -> str:
        return variable_of(key) if self.source == ENVIRONMENT else self.source


def layers_of(config: Path, must_exist: bool) -> list[Layer]:
    beside = [path for path in [spelt(config.with_name(COLLECTIVE_FILE))] if path.exists() and path != config]
    paths = [*beside, *[config] * (must_exist or config.exists())]
    if name := os.environ.get("ACC_PROFILE"):
        if name not in (known := profiles_in(config.parent)):
            raise NotFound(
                f"There is no {config.parent / PROFILES / name}.yaml. {suggest(name, known) if known else ''}"
            )
        paths.append(known[name])
    layers = [*(layer_of(path, read_mapping(path)) for path in paths), Layer(ENVIRONMENT, overrides(os.environ))]
    return [*layers, *_for_the_backend(layers)]


def layer_of(path: Path, given: JsonObject) -> Layer:
    """ACC's collective.yaml is known by the `collective_id` at its top."""
    if "collective_id" not in given:
        return Layer(str(path), given)
    kept = {key: value for key, value in given.items() if key not in (*_OF_NO_EFFECT, "collective_id")}
    named = merged(kept, {"agent": {"collective_id": given["collective_id"]}})
    return Layer(str(path), named, sorted(_OF_NO_EFFECT & given.keys()))


def settings_of(layers: Sequence[Layer]) -> tuple[Settings, JsonObject]:
    """And what was given. An error names the first source with which the settings no longer hold."""
    try:
        return Settings(**(given := _merged(layers))), given
    except BadInput as error:
        if len(layers) > 1:
            settings_of(layers[:-1])
        raise BadInput(f"{layers[-1].source}: {error}") from None


def profiles_in(folder: Path) -> dict[str, Path]:
    return {
        path.stem: path for path in sorted(folder.glob(f"{PROFILES}/*")) if path.suffix.lower() in (".yaml", ".yml")
    }


def spelt(path: Path) -> Path:
    """As .yml, if only that is there."""
    return other if not path.exists() and (other := path.with_suffix(".yml")).exists() else path


def flattened(given: JsonObject, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for key, value in given.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(prefix + key, value)]


def _for_the_backend(layers: Sequence[Layer]) -> Iterator[Layer]:
    """ACC_OLLAMA_MODEL and its likes outrank the file's `model` and `base_url` too."""
    if given := layers[-1].given.get("llm"):
        llm = settings_of(layers)[0].llm
        implied = {} if llm.backend else {"backend": llm.chosen}
        for key in ("model", "base_url"):
            if key not in given and (own := f"{llm.chosen}_{key}") in given:
                yield Layer(variable_of(f"llm.{own}"), {"llm": implied | {key: given[own]}})


def _merged(layers: Sequence[Layer]) -> JsonObject:
    return reduce(merged, (layer.given for layer in layers), {})
