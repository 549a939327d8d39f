"""A project: the folder with `acc-config.yaml` and `roles/`, and what it asks to have running."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from acc_ray.config import catalogs
from acc_ray.config.environment import unused_variables
from acc_ray.config.files import read_mapping, unused_in
from acc_ray.config.gateway import Gateway
from acc_ray.config.layers import COLLECTIVE_FILE, PROFILES, layers_of, settings_of, spelt
from acc_ray.config.mcp_files import McpFiles
from acc_ray.config.registry import REGISTRY_NAME, Registry
from acc_ray.config.role_files import base_rules, load_role, role_paths
from acc_ray.config.settings import DEFAULT_COLLECTIVE, AgentEntry, Settings
from acc_ray.config.storage import check_outlasts_job, check_outlasts_pod
from acc_ray.core.catalogs import Supply
from acc_ray.core.errors import BadInput, near
from acc_ray.core.memories import Index
from acc_ray.core.models import Model, chain_of
from acc_ray.core.peers import SETTINGS_FILE, Nats
from acc_ray.core.roles import ANY_PACK, Role
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject
from acc_ray.governance import secrets
from acc_ray.journal.home import WRAPPING_KEY, Database, Home, default_folder
from acc_ray.journal.journal import Journal
from acc_ray.shipped import SHIPPED

CONFIG_NAME = "acc-config.yaml"
DEFAULT_ROLE = "assistant"
SHORTEST_KEY = 32
StrPath = str | os.PathLike[str]
_S = TypeVar("_S", bound=Spec)


def checked_collective(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", name):
        raise BadInput(f"{name!r:.80} cannot name a collective. Use up to 63 letters, digits, - and _.")
    return name


def config_path(given: StrPath | None) -> Path:
    named = given or os.environ.get("ACC_CONFIG")
    return Path(named).expanduser().absolute() if named else spelt(Path(CONFIG_NAME).absolute())


@dataclass
class Project:
    config: Path
    settings: Settings
    unused: list[str] = field(default_factory=list)  # keys of ACC's that have no effect here

    @classmethod
    def load(cls, config: StrPath | None = None) -> "Project":
        path, unused = config_path(config), unused_variables(os.environ)
        layers = layers_of(path, must_exist=bool(config or os.environ.get("ACC_CONFIG")))
        settings, written = settings_of(layers)
        unused += [key for layer in layers for key in layer.unused]
        return cls(path, settings, [*unused_in(settings, written), *settings.llm.of_other_backends(), *unused])

    @property
    def folder(self) -> Path:
        return self.config.parent

    @property
    def files(self) -> list[Path]:
        """All that a start reads, or would read if it were there."""
        keys = (
            self.folder / path for path in (self.settings.signaling.folder, self.settings.signaling.seed_path) if path
        )
        return [
            self.config,
            self.folder / REGISTRY_NAME,
            self.folder / "roles",
            self.folder / "policy",
            self.folder / PROFILES,
            spelt(self.folder / COLLECTIVE_FILE),
            self.folder / catalogs.FOLDER / catalogs.NAME,
            self.mcps.folder,
            *keys,
        ]

    @property
    def mcps(self) -> McpFiles:
        return McpFiles(self.folder / "mcps")

    @cached_property
    def registry(self) -> Registry:
        return Registry.load(self.config, self.settings)

    def collective(self, name: str | None) -> str:
        return checked_collective(name or self.settings.agent.collective_id or DEFAULT_COLLECTIVE)

    def home(self, name: str | None, path: StrPath | None, journal: str | None = None) -> Home:
        given = path or os.environ.get("ACC_HOME")
        home = Home.at((Path(given).expanduser() if given else default_folder(self.collective(name))).resolve())
        known = home.database
        if not (url := journal or self.settings.journal.url or (known and known.url)):
            return home
        if not isinstance(url, str) or not (
            url.startswith(("postgresql://", "postgres://")) or (known and url == known.url)
        ):
            raise BadInput(
                "journal.url must be like postgresql://USER@HOST/DATABASE. For SQLite in the home, unset it."
            )
        if (key := secrets.read(WRAPPING_KEY)) and len(key) < SHORTEST_KEY:
            raise BadInput(f"{WRAPPING_KEY} needs {SHORTEST_KEY} characters. Make one with `openssl rand -hex 32`.")
        if not key and (file := os.environ.get(f"{WRAPPING_KEY}_FILE")):
            raise BadInput(f"{WRAPPING_KEY}_FILE names {file}, which is empty or cannot be read.")
        name = name or self.settings.agent.collective_id or (known.collective if known else None)
        return Home(home.path, Database(url, self.collective(name), key))

    def name_in(self, home: Home, name: str | None = None) -> str:
        """A home that was given by itself stands for the collective in it."""
        if home.database:
            return home.database.collective
        if name or self.settings.agent.collective_id or not home.marker.exists():
            return self.collective(name)
        return Journal.open(home).control().name

    def check_storage(self, home: Home, folders: Iterable[tuple[str, str | None]]) -> None:
        """Of the home, and of what else holds agents' work."""
        named = [(what, Path(path)) for what, path in folders if path]
        for what, path in [("The home", home.path), *named]:
            check_outlasts_job(what, path)
        if self.settings.deploy_mode == "rhoai":
            if not home.database:
                check_outlasts_pod("The journal's home", home.path, ", or set journal.url to a PostgreSQL database")
            elif not home.database.key:
                check_outlasts_pod("The home with the journal's key", home.path, f", or set {WRAPPING_KEY}")
            for what, path in named:
                check_outlasts_pod(what, path)

    def served_models(self) -> list[Model]:
        """All that are declared, whether or not a role uses them."""
        entries = self.registry.entries.items()
        ids = [id for id, (_, entry) in entries if str(entry.get("backend")).lower() == "serve"]
        return [*map(self.registry.model, ids), *([self.model()] if self.settings.llm.chosen == "serve" else [])]

    def model(self) -> Model:
        try:
            model = self.settings.llm.to_model()
        except BadInput as error:
            raise BadInput(f"The llm settings: {error}") from None
        if model.backend == "embedded" and model.model and (self.folder / model.model).is_dir():
            return model.but(model=str(self.folder / model.model))
        return model

    def supply(self, model: object = None) -> Supply:
        """Packs' roles run on that model, or else on the project's."""
        models = [each for each in chain_of(model or self.model()) if isinstance(each, Model)]
        found, redacts = catalogs.catalogs_for(self.folder), self.settings.compliance.hipaa_mode
        return Supply(
            str(self.folder),
            models=models,
            catalogs=found,
            redacts=redacts,
            rules=base_rules(self.folder / "roles"),
            oversight_timeout_s=self.settings.compliance.oversight_timeout_s,
        )

    def index(self) -> Index | None:
        """None if the settings say nothing of the memory's store or embedder."""
        llm, store, given = self.settings.llm, self.settings.vector_db, dict[str, Any]()
        try:
            if store.backend == "milvus":
                given = {"uri": store.milvus_uri, "token_env": store.milvus_token_env, "store": "milvus"}
                given["prefix"] = store.milvus_collection_prefix
            if llm.embedding_base_url:
                served: JsonObject = {
                    "base_url": llm.embedding_base_url,
                    "api_key_env": llm.embedding_api_key_env or None,
                }
                given["embedder"] = Model("openai_compat", model=llm.embedding_model, **served)
            elif (folder := self.folder / (llm.embedding_model_path or "-") / "model_quantized.onnx").is_file():
                given["embedder"] = Model(model=str(folder.parent))
            elif llm.embedding_model_path or "minilm-l6" not in (llm.embedding_model or "minilm-l6").lower():
                self.unused.append("llm.embedding_model_path" if llm.embedding_model_path else "llm.embedding_model")
            return Index(**given) if given or store.backend or llm.embedding_model else None
        except BadInput as error:
            raise BadInput(f"The vector_db or embedding settings: {error}") from None

    def nats(self, given: Nats | None) -> Nats | None:
        """With every path absolute, and with what its folder says. None if neither names a server."""
        if not isinstance(given, Nats | None):
            raise BadInput(f"nats takes an acc.Nats, not {given!r:.60}.")
        said = self.settings.signaling.model_dump(exclude_defaults=True)
        fields = (
            given.model_dump(exclude_defaults=True) if given else {key.removeprefix("nats_"): said[key] for key in said}
        )
        base = Path.cwd() if given else self.folder
        for key in fields.keys() & {"folder", "seed_path", "ca_path"}:
            if not (path := base / Path(fields[key]).expanduser()).exists():
                raise BadInput(f"The {key} of NATS, {path}, does not exist. `acc bridge init` on the hub makes it.")
            fields[key] = str(path)
        if folder := fields.get("folder"):
            written = read_mapping(Path(folder, SETTINGS_FILE))
            fields = written | {"seed_path": str(Path(folder, written.get("seed_path", "")))} | fields
        return Nats(**fields) if fields else None

    def gateway(self) -> Gateway:
        """With every path absolute."""

        def placed(section: _S, *keys: str) -> _S:
            return section.but(**{key: str(self.folder / path) for key in keys if (path := getattr(section, key))})

        given = placed(self.settings.gateway, "tls_cert", "tls_key")
        return given.but(issuers=[placed(issuer, "jwks_file", "ca_path") for issuer in given.issuers])

    def embedded_model(self) -> str | None:
        """The repository or folder that the settings name for the embedded model, if they do."""
        model = self.model()
        return model.model if model.backend == "embedded" else None

    def role_names(self) -> list[str]:
        """Those that the settings name, else every role in the project."""
        named = [entry.role for entry in self.settings.agents] + list(filter(None, [self.settings.agent.role]))
        found = named or [name for name in role_paths(self.folder / "roles") if not name.startswith("_")]
        return list(dict.fromkeys(found))

    def without_effect(self, roles: Collection[str]) -> str:
        """A sentence on the keys that were read for these roles and changed nothing, if there are any."""
        registry, known = self.registry, {*roles, *role_paths(self.folder / "roles")}
        unmatched = (f"role_models.{name}{near(name, known)}" for name in registry.of_role if name not in known)
        idle = ["models (no role is given one)"] if registry.entries and not registry.used else []
        keys = dict.fromkeys([*self.unused, *unmatched, *idle])
        return f"Accepted, with no effect here: {', '.join(keys)}" if keys else ""

    def has_role(self, name: str) -> bool:
        return name in role_paths(self.folder / "roles")

    def startable_roles(self) -> set[str]:
        """Those with a file, here or shipped."""
        return {name for folder in (self.folder, SHIPPED) for name in role_paths(folder / "roles")} - {"_base"}

    def named_by(self, roles: Sequence[Role], present: Collection[str]) -> list[Role]:
        """The delegates and reviewers that these need, as far as they have files. A shipped one replaces none."""
        kept = (name for name in present if not self.has_role(name))
        found, known, startable = [*roles], {*kept, *(role.name for role in roles)}, self.startable_roles()
        for role in found:
            for name in (*role.delegates, role.reviewer, role.escalate_to):
                if name in startable and name not in known:
                    known.add(name)
                    found.append(self.role(name))
        return found[len(roles) :]

    def role(self, name: str) -> Role:
        if str(self.folder) not in sys.path:  # for the modules that hold its tools
            sys.path.append(str(self.folder))
        settings = self.settings
        over: JsonObject = settings.role_definition if settings.agent.role in (None, name) else {}
        entries = [entry for entry in settings.agents if entry.role == name]
        over = over | _of_entries(entries)
        if settings.required_packages and name not in self.startable_roles() and "pack" not in over:  # as ACC has it
            over = {key: over[key] for key in over.keys() & AgentEntry.model_fields.keys()} | {"pack": ANY_PACK}
        role, unused = load_role(name, self.folder / "roles", over, self.mcps.names())
        self.unused += unused
        return role

    def completed(self, role: Role, with_role_models: bool = True) -> Role:
        """With the project's defaults, and with what the role's ids and names stand for."""
        registry, compliance = self.registry, self.settings.compliance
        try:
            role = role.but(
                model=registry.resolve(role.model or (registry.of_role.get(role.name) if with_role_models else None)),
                agent_models=[*map(registry.resolve, role.agent_models)],
                mcps=[self.mcps.read(server) if isinstance(server, str) else server for server in role.mcps],
            )
        except BadInput as error:
            raise BadInput(f"Role {role.name!r}: {error}") from None
        if compliance.hipaa_mode and "output" not in role.pii.model_fields_set:
            role = role.but(pii=role.pii.but(output="redact"))
        if (
            compliance.oversight_timeout_s is None
            or role.pack
            or "oversight_timeout_s" in role.setpoints.model_fields_set
        ):
            return role
        return role.but(setpoints=role.setpoints.but(oversight_timeout_s=compliance.oversight_timeout_s))


def _of_entries(entries: list[AgentEntry]) -> JsonObject:
    """What the entries under `agents` lay over their role. Several for one role give its agents different models."""
    if len(entries) < 2:
        return {key: value for entry in entries for key, value in entry if key != "role" and value is not None}
    models = [entry.model for entry in entries for _ in range(1 if entry.replicas is None else entry.replicas)]
    if len({entry.purpose for entry in entries}) > 1:
        raise BadInput(f"The entries of {entries[0].role!r} under `agents` differ in purpose. Make them two roles.")
    shared = {key: value for key in ("purpose", "pack") if (value := getattr(entries[0], key))}
    return {"replicas": len(models), "agent_models": models} | shared
