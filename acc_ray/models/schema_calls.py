"""Tool calls for a model that has none of its own: its reply is JSON under a schema that allows only valid calls."""

from dataclasses import dataclass

from msgspec.structs import replace

from acc_ray.core.errors import NoNativeCalls
from acc_ray.core.prompts import Backend, Message, OnText, Prompt, RawCall, Reply
from acc_ray.core.roles import ToolSpec
from acc_ray.core.values import Json, JsonObject, as_text, parse_json

# Without it, a small model copies its last call again and again.
_NUDGE = '\n\nIf that is enough, reply {"answer": ...}.'


@dataclass
class SchemaCalls:
    backend: Backend
    native: bool = False  # use the model's own calls, until it turns out to have none

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        if self.native:
            try:
                return await self.backend.reply(prompt, on_text)
            except NoNativeCalls:
                self.native = False
        messages = _without_tool_roles(prompt.messages, _NUDGE if prompt.tools else "")
        if not prompt.tools:
            return await self.backend.reply(replace(prompt, messages=messages), on_text)
        system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": system + _instructions(prompt)})
        reply = await self.backend.reply(replace(prompt, messages=messages, tools=(), schema=_schema(prompt)))
        try:
            found = parse_json(reply.text)
        except ValueError:
            return reply
        match found:
            case {"tool": str(tool), "arguments": arguments}:
                return replace(reply, text="", calls=(RawCall(tool, as_text(arguments)),))
            case {"answer": answer}:
                return replace(reply, text=as_text(answer))
        return reply

    async def close(self) -> None:
        await self.backend.close()


def _instructions(prompt: Prompt) -> str:
    tools = "\n".join(f"- {_signature(tool)}: {tool.description}" for tool in prompt.tools)
    return (
        f"Tools:\n{tools}\n\n"
        'Reply in JSON. To use a tool: {"tool": NAME, "arguments": {...}}. To finish: {"answer": ...}.'
    )


def _signature(tool: ToolSpec) -> str:
    parameters = tool.parameters.get("properties", {})
    described = (f"{name}: {s['type'] if s.keys() == {'type'} else as_text(s)}" for name, s in parameters.items())
    return f"{tool.name}({', '.join(described)})"


def _schema(prompt: Prompt) -> JsonObject:
    """While a required tool has not run, only that can be called."""
    tools = [tool for tool in prompt.tools if tool.name in prompt.require[:1]]
    tools = tools or [tool for tool in prompt.tools if tool.name not in prompt.stuck_on]
    choices = [{"tool": {"const": tool.name}, "arguments": tool.parameters} for tool in tools]
    if not prompt.require:
        choices.append({"answer": prompt.schema or {"type": "string"}})
    options = []
    for index, choice in enumerate(choices):
        properties = {name: _moved(schema, f"#/anyOf/{index}/properties/{name}") for name, schema in choice.items()}
        options.append(
            {"type": "object", "properties": properties, "required": [*choice], "additionalProperties": False}
        )
    return {"anyOf": options}


def _moved(schema: Json, root: str) -> Json:
    """The schema with its inner references pointing to its new place."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: root + value[1:] if key == "$ref" and str(value).startswith("#") else _moved(value, root)
        for key, value in schema.items()
    }


def _without_tool_roles(messages: list[Message], nudge: str) -> list[Message]:
    plain: list[Message] = []
    tool_of: dict[str, str] = {}
    for message in messages:
        if message["role"] == "tool":
            text = f"Result of {tool_of[message['tool_call_id']]}: {message['content']}{nudge}"
            plain.append({"role": "user", "content": text})
        elif calls := message.get("tool_calls"):
            tool_of = {call["id"]: call["function"]["name"] for call in calls}
            lines = (f'{{"tool": "{c["function"]["name"]}", "arguments": {c["function"]["arguments"]}}}' for c in calls)
            plain.append({"role": "assistant", "content": "\n".join(lines)})
        else:
            plain.append(message)
    return plain
