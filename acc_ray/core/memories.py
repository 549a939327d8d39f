"""What is remembered, and what agents and clients ask of the memory."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from acc_ray.core.events import Value
from acc_ray.core.hosts import check_server_url
from acc_ray.core.models import Model
from acc_ray.core.spec import LOWER, SecretName, Spec
from acc_ray.core.values import as_text

MEMORY = "memory"  # the actor
VIA_MEMORY = "memory of "  # before a label of taint
MAX_ABOUT_CHARS = 2000
Kind = Literal["episode", "text", "note", "document", "genome"]


class Index(Spec):
    """Where the vectors are kept, and what makes them."""

    store: Annotated[Literal["lancedb", "milvus"], LOWER] = "lancedb"
    uri: str | None = None
    token_env: SecretName | None = None
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,63}$")] = "acc_"
    embedder: Model = Field(default_factory=Model)  # `embedded` is all-MiniLM-L6-v2, or a folder with a copy of it

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.store == "milvus":
            check_server_url(self.uri or "", "milvus needs a URI such as http://127.0.0.1:19530.", "token_env")
        elif self.uri:
            raise ValueError("LanceDB keeps its files in the home, and takes no uri.")
        if self.embedder.backend == "anthropic":
            raise ValueError("Anthropic has no embeddings. Use an OpenAI-compatible server, or the default.")
        return self

    @property
    def identity(self) -> str:
        """Vectors that were made under one identity are of no use under another."""
        embedder = "all-MiniLM-L6-v2" if self.embedder.backend == "embedded" else self.embedder.model
        return f"{embedder} in {f'Milvus ({self.prefix}*)' if self.store == 'milvus' else 'LanceDB'}"

    @property
    def secret_names(self) -> set[str]:
        return {*self.embedder.key_names, *filter(None, [self.token_env])}


class Memory(Value, frozen=True):
    """One thing that can be recalled. Its id is the number of the event that it begins with."""

    id: int
    kind: Kind
    role: str
    principal: str | None  # None: shared with all
    text: str
    source: str  # a task's id, a file, or whatever the caller named
    about: str = ""  # what it is found by, if not its text
    place: str = ""  # within a document
    thread: str = ""  # neighbours of one thread lend each other credit
    taint: tuple[str, ...] = ()
    cites: tuple[str, ...] = ()
    reviewed: bool = False
    score: float = 0

    @property
    def citation(self) -> str:
        return f"{self.source}, {self.place}" if self.place else self.source


class Query(Value, frozen=True):
    role: str
    principal: str
    text: str
    k: int
    documents: bool = False
    clean_only: bool = False
    relevant_only: bool = False
    try_reflex: bool = False


class Findings(Value, frozen=True):
    hits: list[tuple[int, float]] = []  # ids and scores, best first  # noqa: RUF012
    reflex: str | None = None  # the answer, as JSON
    margin: float = 0
    audit_rate: float = 0  # if set, the reflex is not used, and the model's answer checks it


def about(value: object) -> str:
    return as_text(value)[:MAX_ABOUT_CHARS]
