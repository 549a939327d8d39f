"""Models by id: `models` and `role_models`, in `acc-config.yaml` or in ACC's `models.yaml`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from acc_ray.config.files import read_mapping
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.models import Model, ModelChoice, chain_of
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject

REGISTRY_NAME = "models.yaml"


class ModelsFile(Spec):
    models: Any = None
    role_models: dict[str, ModelChoice] = Field(default_factory=dict)


@dataclass
class Registry:
    entries: dict[str, tuple[Path, JsonObject]] = field(default_factory=dict)
    of_role: dict[str, Any] = field(default_factory=dict)
    used: bool = False

    @classmethod
    def load(cls, config: Path, in_config: ModelsFile) -> "Registry":
        """What the configuration says outranks the file beside it."""
        registry, path = cls(), config.with_name(REGISTRY_NAME)
        if path.exists() or (path := path.with_suffix(".yml")).exists():
            written = read_mapping(path)
            try:
                in_file = ModelsFile(**written)
            except BadInput as error:
                raise BadInput(f"{path}: {error}") from None
            registry._add(path, in_file)
        registry._add(config, in_config)
        return registry

    def resolve(self, choice: Any) -> Any:
        """The same choice with a model in place of each id."""
        chain = tuple(self.model(entry) if isinstance(entry, str) else entry for entry in chain_of(choice))
        return chain if len(chain) > 1 else next(iter(chain), None)

    def model(self, model_id: str) -> Model:
        """An entry is checked when it is used, since a shared registry may list what only other systems run."""
        if model_id not in self.entries:
            raise NotFound(f"No entry under `models` has the id {model_id!r}. {suggest(model_id, self.entries)}")
        self.used = True
        source, entry = self.entries[model_id]
        given = {key: value for key, value in entry.items() if value not in ("", None)}
        try:
            model = Model(**{key: given[key] for key in given if key not in ("model_id", "label", "notes")})
        except BadInput as error:
            raise BadInput(f"{source}: model {model_id!r}: {error}") from None
        is_bare = model.backend in ("vllm", "llama_stack") and not urlsplit(model.url).path
        return model.but(base_url=f"{model.url}/v1") if is_bare else model

    def _add(self, source: Path, given: ModelsFile) -> None:
        listed = given.models or []
        if isinstance(listed, dict) and all(isinstance(entry, dict) for entry in listed.values()):
            listed = [entry | {"model_id": model_id} for model_id, entry in listed.items()]
        if not (isinstance(listed, list) and all(isinstance(e, dict) and e.get("model_id") for e in listed)):
            raise BadInput(f"{source}: `models` takes a list of entries, each with a model_id.")
        ids = [str(entry["model_id"]) for entry in listed]
        if twice := [model_id for model_id in ids if ids.count(model_id) > 1]:
            raise BadInput(f"{source}: two models have the id {twice[0]!r}. Rename one.")
        self.entries |= {model_id: (source, entry) for model_id, entry in zip(ids, listed, strict=True)}
        self.of_role |= given.role_models
