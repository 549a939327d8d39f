"""A spec as an activity of a Temporal workflow. A retry rejoins the same task, so no effect happens twice."""

import asyncio
import json
import tempfile
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

SPEC = Path(__file__).with_name("ticket.yaml")


@activity.defn
async def sort_ticket(text: str) -> dict[str, str]:
    step = f"{activity.info().workflow_run_id}-{activity.info().activity_id}"
    with tempfile.TemporaryDirectory() as folder:
        inputs, output = Path(folder, "in.json"), Path(folder, "out.json")
        inputs.write_text(json.dumps({"text": text}))
        options = ["--id", step, "--input-file", inputs, "--output-file", output, "--wait"]
        code = await (await asyncio.create_subprocess_exec("acc", "run", SPEC, *options)).wait()
        if code:  # below 0 it was killed, and its task goes on
            raise ApplicationError(f"acc run exited with {code}", non_retryable=code > 0)
        return json.loads(output.read_text())


@workflow.defn
class SortTicket:
    @workflow.run
    async def run(self, text: str) -> dict[str, str]:
        return await workflow.execute_activity(sort_ticket, text, start_to_close_timeout=timedelta(hours=25))


async def main() -> None:
    client = await Client.connect("localhost:7233")
    await Worker(client, task_queue="tickets", workflows=[SortTicket], activities=[sort_ticket]).run()


if __name__ == "__main__":
    asyncio.run(main())
