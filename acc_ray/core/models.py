"""Models, as users declare them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from acc_ray.core.hosts import check_server_url
from acc_ray.core.spec import LOWER, SecretName, Spec

EMBEDDED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
OLLAMA_URL = "http://127.0.0.1:11434"
OLLAMA_WINDOW = 8192  # its own default is whatever the machine's memory suggests
_DEFAULT_URLS = {"ollama": OLLAMA_URL, "anthropic": "https://api.anthropic.com"}


class Model(Spec):
    """Where a role's model calls go."""

    backend: Annotated[Literal["embedded", "openai_compat", "vllm", "llama_stack", "ollama", "anthropic"], LOWER] = (
        "embedded"
    )
    model: str | None = None  # for `embedded`: a SmolLM2 repository or a local folder
    base_url: str | None = None
    api_key_env: Annotated[SecretName | None, Field(repr=False)] = None
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    context_window: Annotated[int | None, Field(ge=256)] = None
    tool_calls: Annotated[Literal["auto", "native", "schema"], LOWER] = "auto"
    request_timeout_s: Annotated[float, Field(gt=0)] = 120
    max_retries: Annotated[int, Field(ge=0, le=100)] = 3
    prompt_cache: bool = True  # for `anthropic`
    zone: Annotated[str | None, LOWER] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.backend == "embedded":
            if self.base_url:
                raise ValueError("the embedded model has no base_url. For a server, set the backend to openai_compat.")
            return self
        if self.backend in _DEFAULT_URLS:
            advice = (
                f"base_url must be like {_DEFAULT_URLS[self.backend]}."
                if self.model
                else f"{self.backend} needs a model."
            )
        else:
            advice = f"{self.backend} needs a model and a base_url such as http://127.0.0.1:8000/v1."
        if not self.model:
            raise ValueError(advice)
        check_server_url(self.url, advice, "api_key_env")
        return self

    def __str__(self) -> str:
        return f"embedded {self.model or EMBEDDED_MODEL}" if not self.url else f"{self.model} at {self.url}"

    @property
    def url(self) -> str:
        given = (self.base_url or _DEFAULT_URLS.get(self.backend, "")).rstrip("/")
        return given.removesuffix("/v1") if self.backend in _DEFAULT_URLS else given

    @property
    def window(self) -> int | None:
        return self.context_window or (OLLAMA_WINDOW if self.backend == "ollama" else None)

    @property
    def key_names(self) -> tuple[str, ...]:
        """The first of these secrets that is set holds its key."""
        if self.api_key_env:
            return (self.api_key_env,)
        return ("ACC_ANTHROPIC_API_KEY", "ANTHROPIC_API_KEY") if self.backend == "anthropic" else ()


def _choice(given: Any) -> Any:
    if isinstance(given, list | tuple) and given:
        return tuple(map(_entry, given))
    return None if given is None else _entry(given)


def _entry(given: Any) -> Model | str:
    if isinstance(given, dict):
        return Model(**given)
    if not isinstance(given, Model | str):
        raise ValueError(f"it takes an acc.Model, the id of one, or a list of these, not {given!r:.60}.")
    return given


# None, a model, the id of one in the registry, or a failover chain of these.
ModelChoice = Annotated[Any, BeforeValidator(_choice)]


def chain_of(choice: Any) -> tuple[Any, ...]:
    return () if choice is None else tuple(choice) if isinstance(choice, list | tuple) else (choice,)
