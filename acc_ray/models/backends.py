"""From a model's declaration to the stack of backends that serves it."""

from collections.abc import Callable

from acc_ray.core.prompts import Backend
from acc_ray.core.roles import Model
from acc_ray.models.retrying import Retrying
from acc_ray.models.schema_calls import SchemaCalls

OpenBackend = Callable[[Model], Backend]


def open_backend(embedded: OpenBackend, model: Model) -> Backend:
    """Where the embedded model runs is the caller's choice."""
    if model.backend == "embedded":
        return SchemaCalls(Retrying(embedded(model), model.max_retries))
    from acc_ray.models.openai_compat import OpenAICompat

    server = Retrying(OpenAICompat(model), model.max_retries)
    return SchemaCalls(server) if model.tool_calls == "schema" else server
