"""From a model's declaration to the stack of backends that serves it."""

from collections.abc import Callable

from acc_ray.core.models import Model
from acc_ray.core.prompts import Backend
from acc_ray.models.schema_calls import SchemaCalls

OpenBackend = Callable[[Model], Backend]


def open_backend(embedded: OpenBackend, model: Model) -> Backend:
    """Where the embedded model runs is the caller's choice."""
    if model.backend == "embedded":
        return SchemaCalls(embedded(model))
    server = _server(model)
    return server if model.tool_calls == "native" else SchemaCalls(server, native=model.tool_calls == "auto")


def embedded_here(model: Model) -> Backend:
    from acc_ray.models.embedded.generate import Embedded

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
