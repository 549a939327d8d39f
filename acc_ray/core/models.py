"""Models, as users declare them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from acc_ray.core.hosts import check_server_url
from acc_ray.core.spec import LOWER, SecretName, Spec

EMBEDDED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
OLLAMA_URL = "http://127.0.0.1:11434"
OLLAMA_WINDOW = 8192  # its own default is whatever the machine's memory suggests
Backend = Literal["embedded", "openai_compat", "vllm", "llama_stack", "ollama", "anthropic", "serve"]
_DEFAULT_URLS = {"ollama": OLLAMA_URL, "anthropic": "https://api.anthropic.com"}


class Serving(Spec):
    """How the cluster's own Ray Serve runs a model."""

    engine: Annotated[Literal["auto", "vllm", "embedded"], LOWER] = "auto"
    source: str | None = None  # of the weights, if not the repository that the model's name stands for
    min_replicas: Annotated[int, Field(ge=0)] = 1
    max_replicas: Annotated[int, Field(ge=1)] = 1
    target_ongoing_requests: Annotated[int, Field(ge=1)] = 32
    tensor_parallel_size: Annotated[int, Field(ge=1)] = 1
    accelerator_type: str | None = None
    tool_parser: str | None = None
    engine_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas is above max_replicas, which is {self.max_replicas}. Raise that.")
        return self

    def __hash__(self) -> int:
        return hash(self.tensor_parallel_size)  # engine_kwargs has none


class Model(Spec):
    """Where a role's model calls go."""

    backend: Annotated[Backend, LOWER] = "embedded"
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
    serving: Serving | None = None  # for `serve`

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.backend == "serve":
            if self.base_url or not self.model:
                raise ValueError(
                    "serve takes a model and no base_url. For a server that exists, set the backend to vllm."
                )
            return self
        if self.serving:
            raise ValueError("serving is for models that the cluster deploys. Set the backend to serve.")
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
        if self.backend == "serve":
            return f"{self.model} on Ray Serve"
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
