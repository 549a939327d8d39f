"""A conversation: tasks of one role and one principal, each of which sees those before it."""

from typing import TYPE_CHECKING, Unpack

from acc_ray.client.channel import Channel
from acc_ray.client.task import Task
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.results import Result
from acc_ray.core.values import JsonObject

if TYPE_CHECKING:
    from acc_ray.client.collective import Collective, TurnOptions


class Session(Displayed):
    def __init__(self, team: "Collective", channel: Channel, role: str, id: str, principal: str) -> None:
        self._team, self._channel = team, channel
        self.role, self.id, self.principal = role, id, principal

    def __repr__(self) -> str:
        return f"<Session {self.id} with {self.role}>"

    def run(self, input: object, timeout: float | None = None, **options: Unpack["TurnOptions"]) -> Result:
        return self._team.run(self.role, input, timeout=timeout, principal=self.principal, session=self.id, **options)

    async def arun(self, input: object, **options: Unpack["TurnOptions"]) -> Result:
        return await self._team.arun(self.role, input, principal=self.principal, session=self.id, **options)

    def submit(self, input: object, **options: Unpack["TurnOptions"]) -> Task:
        return self._team.submit(self.role, input, principal=self.principal, session=self.id, **options)

    def messages(self) -> list[JsonObject]:
        """What was asked and what was answered, in order."""
        journal, messages = self._channel.journal, []
        for task in journal.tasks(journal.session_ids(ev.Request(self.role, None, self.principal, session=self.id))):
            messages.append({"role": "user", "content": task.request.input})
            if task.ended and task.ended.output is not None:
                partial = {"partial": True} if task.ended.partial else {}
                messages.append({"role": "assistant", "content": task.ended.output} | partial)
        return messages

    def tables(self) -> list[Table]:
        return [Table(f"Session {self.id}", (), [(message["role"], message["content"]) for message in self.messages()])]
