"""From a model's declaration to the stack of backends that serves it."""

from collections.abc import Callable

from acc_ray.core.errors import ModelError
from acc_ray.core.models import Model
from acc_ray.core.prompts import Backend
from acc_ray.models.schema_calls import SchemaCalls

OpenBackend = Callable[[Model], Backend]


def open_backend(local: OpenBackend, model: Model) -> Backend:
    """How to reach the embedded model, or one that the cluster serves, is the caller's choice."""
    if model.backend == "embedded":
        return SchemaCalls(local(model))
    server = local(model) if model.backend == "serve" else _server(model)
    return server if model.tool_calls == "native" else SchemaCalls(server, native=model.tool_calls == "auto")


def embedded_here(model: Model) -> Backend:
    from acc_ray.models.embedded.generate import Embedded

    if model.backend == "serve":
        raise ModelError(f"{model} is reached only by agents on Ray. Use acc.start, or see `acc inference status`.")
    return Embedded(model)


def _server(model: Model) -> Backend:
    if model.backend == "anthropic":
        from acc_ray.models.anthropic import Anthropic

        return Anthropic(model)
    if model.backend == "ollama":
        from acc_ray.models.ollama import Ollama

        return Ollama(model)
    from acc_ray.models.openai_compat import OpenAICompat

    return OpenAICompat(model)
