"""A project: the folder with `acc-config.yaml` and `roles/`, and what it asks to have running."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from acc_ray.config.environment import overrides, unused_variables
from acc_ray.config.files import merged, read_mapping, unused_in
from acc_ray.config.role_files import load_role, role_paths
from acc_ray.config.settings import DEFAULT_COLLECTIVE, AgentEntry, Settings
from acc_ray.core.errors import BadInput
from acc_ray.core.roles import Model, Role
from acc_ray.core.values import JsonObject
from acc_ray.journal.home import Home

CONFIG_NAME = "acc-config.yaml"
DEFAULT_ROLE = "assistant"
StrPath = str | os.PathLike[str]


def checked_collective(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", name):
        raise BadInput(f"{name!r:.80} cannot name a collective. Use up to 63 letters, digits, - and _.")
    return name


@dataclass
class Project:
    folder: Path
    settings: Settings
    unused: list[str] = field(default_factory=list)  # keys of ACC's that have no effect here

    @classmethod
    def load(cls, config: StrPath | None = None) -> "Project":
        named = config or os.environ.get("ACC_CONFIG")
        path = Path(named or CONFIG_NAME).expanduser().absolute()
        if not named and not path.exists() and path.with_suffix(".yml").exists():
            path = path.with_suffix(".yml")
        written = read_mapping(path) if named or path.exists() else {}
        unused = unused_variables(os.environ)
        for source, given in ((str(path), written), ("An ACC_* variable", merged(written, overrides(os.environ)))):
            try:
                settings = Settings(**given)
            except BadInput as error:
                raise BadInput(f"{source}: {error}") from None
        return cls(path.parent, settings, [*unused_in(settings, written), *unused])

    def collective(self, name: str | None) -> str:
        return checked_collective(name or self.settings.agent.collective_id or DEFAULT_COLLECTIVE)

    def home(self, name: str | None, path: StrPath | None) -> Home:
        given = path or os.environ.get("ACC_HOME")
        folder = Path(given).expanduser() if given else platformdirs.user_data_path("acc-ray") / self.collective(name)
        return Home(folder.resolve())

    def model(self) -> Model:
        try:
            model = self.settings.llm.to_model()
        except BadInput as error:
            raise BadInput(f"The llm settings: {error}") from None
        if model.backend == "embedded" and model.model and (self.folder / model.model).is_dir():
            return model.but(model=str(self.folder / model.model))
        return model

    def embedded_model(self) -> str | None:
        """The repository or folder that the settings name for the embedded model, if they do."""
        model = self.model()
        return model.model if model.backend == "embedded" else None

    def role_names(self) -> list[str]:
        """Those that the settings name, else every role in the project."""
        named = [entry.role for entry in self.settings.agents] + list(filter(None, [self.settings.agent.role]))
        found = named or [name for name in role_paths(self.folder / "roles") if not name.startswith("_")]
        return list(dict.fromkeys(found))

    def has_role(self, name: str) -> bool:
        return name in role_paths(self.folder / "roles")

    def role(self, name: str) -> Role:
        if str(self.folder) not in sys.path:  # for the modules that hold its tools
            sys.path.append(str(self.folder))
        settings = self.settings
        over: JsonObject = settings.role_definition if settings.agent.role in (None, name) else {}
        entry = next((entry for entry in settings.agents if entry.role == name), AgentEntry(name))
        role, unused = load_role(
            name, self.folder / "roles", over | entry.model_dump(exclude={"role"}, exclude_none=True)
        )
        self.unused += unused
        return role

    def with_defaults(self, role: Role) -> Role:
        timeout = self.settings.compliance.oversight_timeout_s
        if timeout is None or "oversight_timeout_s" in role.setpoints.model_fields_set:
            return role
        return role.but(setpoints=role.setpoints.but(oversight_timeout_s=timeout))
