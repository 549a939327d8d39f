"""Run one task (model call, async tool, model call) N times on one agent library."""

from __future__ import annotations

import argparse
import asyncio
import json
import logging
import os
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvloop

os.environ.update(  # No telemetry, trace uploads or version checks. Set before any peer is imported.
    AGENT_FRAMEWORK_USER_AGENT_DISABLED="true",
    AGNO_TELEMETRY="false",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    ENABLE_INSTRUMENTATION="false",
    LANGSMITH_TRACING="false",
    ORT_DISABLE_TELEMETRY="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
)

MODEL = "scripted"
SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
TOOLS: Any = [
    {"type": "function", "function": {"name": "lookup", "description": "Look up a key.", "parameters": SCHEMA}}
]

# (task id, prompt) -> answer. A durable peer resumes the task when the prompt is None.
Run = Callable[[str, str | None], Awaitable[str]]


async def lookup(key: str) -> str:
    """Look up a key."""
    return "value-of-" + key


@dataclass
class Setup:
    url: str
    db: Path
    transport: str = "aiohttp"
    tool: Callable[[str], Awaitable[str]] = lookup
    imported_at: float = 0
    replicas: int = 1
    database: str | None = None  # PostgreSQL's URL
    cpu_seconds: Callable[[], float] = time.process_time  # user + system, all threads

    def imported(self) -> None:
        """Stop the import clock."""
        self.imported_at = time.perf_counter()

    def http(self) -> Any:
        import openai

        return openai.DefaultAioHttpClient() if self.transport == "aiohttp" else openai.DefaultAsyncHttpxClient()

    def openai(self) -> Any:
        from openai import AsyncOpenAI

        return AsyncOpenAI(base_url=self.url, api_key="none", max_retries=0, http_client=self.http())


@asynccontextmanager
async def acc_ray(s: Setup, memory: bool = False) -> AsyncIterator[Run]:
    """With its defaults: the journal synced at every commit, and the gate on."""
    import psutil

    import acc_ray as acc

    s.imported()
    role = acc.Role("bench", tools=[acc.tool(effect="read")(s.tool)], memory=memory, replicas=s.replicas)
    model = acc.Model("openai_compat", model=MODEL, base_url=s.url)
    with acc.start("bench", [role], model, home=s.db.parent / "home", journal=s.database, config=os.devnull) as team:
        family = psutil.Process().children(recursive=True)  # the launcher, all of Ray and every actor
        assert {agent.pid for agent in team.agents()} <= {process.pid for process in family}
        s.cpu_seconds = lambda: time.process_time() + sum(sum(process.cpu_times()[:2]) for process in family)

        async def run(task: str, prompt: str | None) -> str:
            result = await team.arun("bench", prompt, id=task)
            assert not result.memory_error, result.memory_error
            return str(result.output)

        yield run
    assert team.verify().ok


@asynccontextmanager
async def raw_aiohttp(s: Setup) -> AsyncIterator[Run]:
    import aiohttp
    import orjson

    s.imported()
    connector, headers = aiohttp.TCPConnector(limit=0), {"content-type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True) as http:

        async def run(_: str, prompt: str | None) -> str:
            messages = [{"role": "user", "content": prompt}]
            while True:
                body = orjson.dumps({"model": MODEL, "messages": messages, "tools": TOOLS})
                async with http.post(s.url + "/chat/completions", data=body) as response:
                    message = orjson.loads(await response.read())["choices"][0]["message"]
                if not message.get("tool_calls"):
                    return str(message["content"])
                messages.append(message)
                for call in message["tool_calls"]:
                    result = await s.tool(orjson.loads(call["function"]["arguments"])["key"])
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

        yield run


@asynccontextmanager
async def raw_openai_sdk(s: Setup) -> AsyncIterator[Run]:
    import openai  # noqa: F401

    s.imported()
    async with s.openai() as client:

        async def run(_: str, prompt: str | None) -> str:
            messages = [{"role": "user", "content": prompt}]
            while True:
                response = await client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS)
                message = response.choices[0].message
                if not message.tool_calls:
                    return str(message.content)
                messages.append(message.to_dict())
                for call in message.tool_calls:
                    result = await s.tool(json.loads(call.function.arguments)["key"])
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

        yield run


@asynccontextmanager
async def langgraph(s: Setup, durable: bool = False, memory: bool = False) -> AsyncIterator[Run]:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import END, START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    if durable:
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    s.imported()
    async with s.http() as http:
        tools = [tool(s.tool)]
        chat = ChatOpenAI(model=MODEL, base_url=s.url, api_key="none", max_retries=0, http_async_client=http)
        model = chat.bind_tools(tools)

        async def call_model(state: Any) -> Any:
            return {"messages": [await model.ainvoke(state["messages"])]}

        async def route(state: Any) -> Any:  # Async, because the stock tools_condition costs a thread hop.
            return "tools" if state["messages"][-1].tool_calls else END

        builder = StateGraph(MessagesState).add_node("model", call_model).add_node("tools", ToolNode(tools))
        builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", route)

        async def run(graph: Any, task: str, prompt: str | None) -> str:
            start = {"messages": [("user", prompt)]} if prompt else None
            options = {"config": {"configurable": {"thread_id": task}}, "durability": "sync"} if durable else {}
            return str((await graph.ainvoke(start, **options))["messages"][-1].content)

        if memory:
            async with AsyncSqliteSaver.from_conn_string(str(s.db)) as saver, minilm_store(s) as store:
                yield partial(with_recall, builder.compile(checkpointer=saver, store=store), store)
        elif durable:
            async with AsyncSqliteSaver.from_conn_string(str(s.db)) as saver:
                yield partial(run, builder.compile(checkpointer=saver))
        else:
            yield partial(run, builder.compile())


@asynccontextmanager
async def minilm_store(s: Setup) -> AsyncIterator[Any]:
    """LangGraph's SQLite store on acc-ray's embedder, on both cores, and with an input embedded once as there."""
    from functools import cache

    import numpy as np
    import onnxruntime
    from langgraph.store.sqlite.aio import AsyncSqliteStore
    from tokenizers import Tokenizer

    folder, options = Path(os.environ["MINILM"]), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    network, tokenizer = (
        onnxruntime.InferenceSession(folder / "model_quantized.onnx", options),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    tokenizer.padding = None
    tokenizer = tokenizer.compile()

    @cache
    def vector(text: str) -> list[float]:
        ids = np.array([[*tokenizer.encode(text).ids]])
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return network.run(None, given)[0][0].mean(axis=0).tolist()

    async def embed(texts: list[str]) -> list[list[float]]:
        return await asyncio.to_thread(lambda: [*map(vector, texts)])

    index = {"dims": 384, "embed": embed, "fields": ["input"]}
    async with AsyncSqliteStore.from_conn_string(str(s.db.with_name("store.db")), index=index) as store:
        await store.setup()
        await store.conn.execute("PRAGMA journal_mode=WAL")
        yield store


async def with_recall(graph: Any, store: Any, task: str, prompt: str) -> str:
    """Around the graph, not as two more nodes, which would each cost it a checkpoint."""
    found = await store.asearch(("bench",), query=prompt, limit=5)
    messages = [("user", json.dumps([item.value for item in found])), ("assistant", "Noted."), ("user", prompt)]
    state = await graph.ainvoke({"messages": messages}, {"configurable": {"thread_id": task}}, durability="sync")
    await store.aput(("bench",), task, {"input": prompt, "answer": (answer := str(state["messages"][-1].content))})
    return answer


@asynccontextmanager
async def openai_agents(s: Setup, durable: bool = False) -> AsyncIterator[Run]:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled

    s.imported()
    set_tracing_disabled(True)
    async with s.openai() as client:
        agent = Agent(name="bench", model=OpenAIChatCompletionsModel(MODEL, client), tools=[function_tool(s.tool)])

        async def run(task: str, prompt: str | None) -> str:
            if not durable:
                return str((await Runner.run(agent, prompt)).final_output)
            with closing(SQLiteSession(task, s.db)) as session:
                return str((await Runner.run(agent, prompt or [], session=session)).final_output)

        if durable:
            # SQLite checkpoints and deletes the WAL when its last connection closes: keep one open.
            with closing(SQLiteSession("idle", s.db)) as idle:
                await idle.get_items()
                yield run
        else:
            yield run


@asynccontextmanager
async def pydantic_ai(s: Setup) -> AsyncIterator[Run]:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    s.imported()
    async with s.openai() as client:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, name="bench", tools=[s.tool])

        async def run(_: str, prompt: str | None) -> str:
            return str((await agent.run(prompt)).output)

        yield run


@asynccontextmanager
async def pydantic_ai_dbos(s: Setup, wal: bool = False) -> AsyncIterator[Run]:
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai import Agent
    from pydantic_ai.durable_exec.dbos import DBOSDurability
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    s.imported()
    if wal:  # DBOS leaves SQLite's rollback journal on. WAL is a property of the file, so set it first.
        with closing(sqlite3.connect(s.db)) as db:
            db.execute("PRAGMA journal_mode=WAL")
    # DBOS 3.9 has no admin server, and connects to Conductor only when given a key.
    url = s.database or f"sqlite:///{s.db}"
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    async with s.openai() as client:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
        # Function tools are checkpointed only when the user makes them steps.
        agent = Agent(model, name="bench", tools=[DBOS.step()(s.tool)], capabilities=[DBOSDurability()])

        async def answer(prompt: str) -> str:
            return str((await agent.run(prompt)).output)

        workflow = DBOS.workflow()(answer)

        async def run(task: str, prompt: str | None) -> str:
            if prompt is None:  # launch() has already restarted it
                return str(await (await DBOS.retrieve_workflow_async(task)).get_result())
            with SetWorkflowID(task):
                return str(await workflow(prompt))

        DBOS.launch()
        try:
            yield run
        finally:
            DBOS.destroy()


@asynccontextmanager
async def agent_framework(s: Setup) -> AsyncIterator[Run]:
    from agent_framework import Agent, tool
    from agent_framework.openai import OpenAIChatCompletionClient

    s.imported()
    async with s.openai() as client:
        agent = Agent(client=OpenAIChatCompletionClient(model=MODEL, async_client=client), tools=[tool(s.tool)])

        async def run(_: str, prompt: str | None) -> str:
            return str((await agent.run(prompt)).text)

        yield run


@asynccontextmanager
async def agno(s: Setup) -> AsyncIterator[Run]:
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat
    from agno.tools import tool

    s.imported()
    async with s.openai() as client:
        agent = Agent(model=OpenAIChat(id=MODEL, async_client=client), tools=[tool(s.tool)], telemetry=False)

        async def run(task: str, prompt: str | None) -> str:
            return str((await agent.arun(prompt, session_id=task)).content)

        yield run


@asynccontextmanager
async def crewai(s: Setup) -> AsyncIterator[Run]:
    os.environ["CREWAI_STORAGE_DIR"] = str(s.db.parent)
    from crewai import LLM, Agent
    from crewai.events.event_listener import event_listener
    from crewai.tools import tool

    s.imported()
    event_listener.formatter.verbose = False  # Agent(verbose=False) alone still prints panels.
    logging.getLogger("crewai").setLevel(logging.ERROR)  # It warns about the unknown model on every call.
    # kickoff_async makes blocking model calls on the default executor, which has only cores + 4 threads.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1024))
    llm = LLM(model=MODEL, provider="openai", base_url=s.url, api_key="none", max_retries=0)
    agent = Agent(role="clerk", goal="Look up keys", backstory="A clerk.", llm=llm, tools=[tool(s.tool)], verbose=False)

    async def run(_: str, prompt: str | None) -> str:
        return str((await agent.kickoff_async(prompt)).raw)

    yield run


# name -> (distributions whose versions are reported, peer)
PEERS: dict[str, tuple[str, Callable[[Setup], AbstractAsyncContextManager[Run]]]] = {
    "acc-ray": ("acc-ray ray", acc_ray),
    "acc-ray-memory": ("acc-ray ray", partial(acc_ray, memory=True)),
    "langgraph-memory": ("langgraph langgraph-checkpoint-sqlite", partial(langgraph, durable=True, memory=True)),
    "raw-aiohttp": ("aiohttp", raw_aiohttp),
    "raw-openai-sdk": ("openai", raw_openai_sdk),
    "langgraph": ("langgraph", langgraph),
    "langgraph-sqlite": ("langgraph langgraph-checkpoint-sqlite", partial(langgraph, durable=True)),
    "openai-agents": ("openai-agents", openai_agents),
    "openai-agents-sqlite": ("openai-agents", partial(openai_agents, durable=True)),
    "pydantic-ai": ("pydantic-ai-slim", pydantic_ai),
    "pydantic-ai-dbos": ("pydantic-ai-slim dbos", pydantic_ai_dbos),
    "pydantic-ai-dbos-wal": ("pydantic-ai-slim dbos", partial(pydantic_ai_dbos, wal=True)),
    "agent-framework": ("agent-framework-core", agent_framework),
    "agno": ("agno", agno),
    "crewai": ("crewai", crewai),
}


async def drive(run: Run, numbers: range, concurrency: int) -> list[float]:
    """Run the tasks on a closed loop of workers, check each answer, return sorted latencies."""
    todo, latencies = iter(numbers), []

    async def worker() -> None:
        for i in todo:
            start = time.perf_counter()
            answer = await run(f"task-{i}", f"Please look up k{i}")
            latencies.append(time.perf_counter() - start)
            if answer != f"answer: value-of-k{i}":
                raise AssertionError(f"task {i} answered {answer!r}")

    async with asyncio.TaskGroup() as group:
        for _ in range(concurrency):
            group.create_task(worker())
    return sorted(latencies)


async def measure(args: argparse.Namespace, db: Path) -> dict[str, Any]:
    distributions, peer = PEERS[args.peer]
    setup, n = (
        Setup(args.url.rstrip("/"), db, args.transport, replicas=args.replicas, database=args.database),
        args.tasks,
    )
    began = time.perf_counter()
    async with peer(setup) as run:
        await drive(run, range(n, n + args.warmup), args.concurrency)
        wall, cpu = time.perf_counter(), setup.cpu_seconds()
        latencies = await drive(run, range(n), args.concurrency)
        wall, cpu = time.perf_counter() - wall, setup.cpu_seconds() - cpu
    return {
        "peer": args.peer,
        "version": " + ".join(version(d) for d in distributions.split()),
        "tasks_per_s": round(n / wall, 1),
        "cpu_ms_per_task": round(cpu / n * 1000, 3),
        "p50_ms": round(latencies[n // 2] * 1000, 2),
        "p99_ms": round(latencies[n * 99 // 100] * 1000, 2),
        "import_s": round(setup.imported_at - began, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--url", required=True, help="for example http://127.0.0.1:8900/v1")
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--warmup", type=int, default=20)
    parser.add_argument("--transport", choices=["aiohttp", "httpx"], default="aiohttp", help="of the openai SDK")
    parser.add_argument("--replicas", type=int, default=1, help="of acc-ray's agent")
    parser.add_argument("--database", help="a PostgreSQL URL, for acc-ray and DBOS")
    args = parser.parse_args()
    if min(args.tasks, args.concurrency) < 1:
        parser.error("--tasks and --concurrency must be at least 1")
    with tempfile.TemporaryDirectory(prefix="peers-") as directory:
        result = uvloop.run(measure(args, Path(directory, "state.db")))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
