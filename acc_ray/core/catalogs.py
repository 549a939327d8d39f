"""Where packs come from, and who must have signed them."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import model_validator

from acc_ray.core.hosts import check_server_url
from acc_ray.core.models import Model
from acc_ray.core.rules import Rule
from acc_ray.core.spec import LOWER, Spec


class Signer(Spec):
    key_path: str | None = None
    key: str | None = None  # that file's text
    issuer: str = ""
    subject_pattern: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.key_path or self.key or (self.issuer and self.subject_pattern)):
            raise ValueError("it takes a key_path, or an issuer and a subject_pattern.")
        return self


class Catalog(Spec):
    id: str
    mode: Annotated[Literal["file", "https"], LOWER]
    required_signer: Signer
    tier: Annotated[Literal["trusted", "tp", "community", "self"], LOWER] = "self"
    path: str | None = None
    url: str | None = None
    ca_path: str | None = None
    priority: int = 100

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.path if self.mode == "file" else (self.url or "").startswith("https://")):
            raise ValueError("the mode file takes a path, and https a url that starts with https://.")
        if self.mode == "https":
            check_server_url(self.url or "", "url must be like https://packs.example.org.", "a catalog in a folder")
        return self


class Supply(Spec):
    """What installing a pack needs of the project, so that the arbiter can do it too."""

    folder: str
    models: Sequence[Model] = ()  # for its roles
    catalogs: Sequence[Catalog] = ()  # the first that has a pack's name is the only one asked for it
    redacts: bool = False  # personal data in its roles' answers
    rules: Sequence[Rule] = ()  # of the project's _base
    oversight_timeout_s: float | None = None

    @property
    def matters(self) -> bool:
        """Enough to be journaled."""
        return bool(self.catalogs or self.redacts or self.rules or self.oversight_timeout_s)
