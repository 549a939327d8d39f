"""Whether a model can call a tool, found out by having it call one."""

from acc_ray.core.models import Model
from acc_ray.core.prompts import Prompt
from acc_ray.core.roles import ToolSpec
from acc_ray.core.text_calls import recover_calls
from acc_ray.models.backends import embedded_here, open_backend
from acc_ray.models.schema_calls import SchemaCalls

_CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
_TOOL = ToolSpec("get_weather", effect="read", description="Get the weather in a city.", parameters=_CITY)
_QUESTION = {"role": "user", "content": "Use the tool get_weather to find the weather in Oslo."}


async def probe(model: Model) -> str | None:
    """How it made the call, or None if it made none. Raises ModelError."""
    backend = open_backend(embedded_here, model)
    try:
        reply = await backend.reply(
            Prompt([_QUESTION], [_TOOL], None, [_TOOL.name], model.max_tokens, model.temperature)
        )
    finally:
        await backend.close()
    if not any(call.tool == _TOOL.name for call in reply.calls or recover_calls(reply.text)):
        return None
    if isinstance(backend, SchemaCalls) and not backend.native:
        return "under a schema"
    return "natively" if reply.calls else "as text"
