"""What ACP's clients send. Long text is cut, as they expect."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from acc_ray.client.board import NAMELESS
from acc_ray.core.values import JsonObject

MAX_TODOS = 500
Name = Annotated[str, Field(min_length=1, max_length=200)]
Size = Annotated[int, Field(ge=0, le=10**12)]
Line = Annotated[str, AfterValidator(lambda text: text[:200])]
Text = Annotated[str, AfterValidator(lambda text: text[:500])]
Needed = Annotated[str, Field(min_length=1), AfterValidator(lambda text: text[:500])]
Priority = Literal["normal", "high", "urgent"]


class Empty(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class ById(Empty):
    id: Name


class Outcome(Empty):
    result: str = ""
    error: str = ""


class Complete(Outcome):
    activity_id: Name
    content_size: Size = 0


class Start(Outcome):
    action: Name
    target: str = ""
    details: str = ""
    content_size: Size = 0
    priority: Line = "medium"
    metadata: JsonObject = {}
    complete_id: str = ""
    complete_content_size: Size = 0


class Batch(Empty):
    operations: Annotated[list[JsonObject], Field(max_length=50)]


class Stop(Empty):
    reason: Text = "User requested"


class Nudge(Empty):
    message: Annotated[str, Field(min_length=1, max_length=4000)]
    priority: Priority = "normal"
    requires_ack: bool = False


class Todo(Empty):
    content: Needed
    id: Line = ""
    status: Literal["pending", "in_progress", "completed"] = "pending"
    priority: Line = "medium"


class OneTodo(Empty):
    todo: Todo

    @model_validator(mode="before")
    @classmethod
    def _may_be_bare(cls, given: Any) -> Any:
        return given if "todo" in given else {"todo": given}


class Todos(Empty):
    todos: Annotated[list[Todo], Field(max_length=MAX_TODOS)]


class Note(Empty):
    content: Needed
    category: Literal["decision", "insight", "context", "warning", "todo"] = "context"
    importance: Line = "normal"


class Shell(Empty):
    command: Needed
    status: Line = "completed"
    output_preview: Line = ""
    metadata: JsonObject = {}
    agent_name: Line = ""
    tool: Line = ""


class Named(Empty):
    agent_name: Name


class Registration(Named):
    capabilities: list[Any] = []
    model_name: Line | None = None
    endpoint: Text | None = None
    skills: list[Any] = []


class Message(Empty):
    to_agent: Name
    from_agent: Name = NAMELESS
    type: Literal["request", "response", "notification"] = "notification"
    action: Line | None = None
    payload: Any = None
    priority: Priority = "normal"
    ttl: Annotated[int, Field(ge=1, le=10**8)] = 3600
    reply_to: Line | None = None
    contextId: Line | None = None


class Filter(Empty):
    to: str = ""
    sender: Annotated[str, Field(alias="from")] = ""
    type: str = ""
