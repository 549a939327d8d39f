"""A fan-out on LangGraph, for plans.py: `send_peer.py URL WIDTH` prints its seconds, after a warm-up."""

import operator
import sys
import tempfile
import time
from typing import Annotated, TypedDict

import openai
import uvloop
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send


class State(TypedDict):
    items: list[str]
    answers: Annotated[list[str], operator.add]


async def main(url, width):
    async with openai.DefaultAioHttpClient() as http:
        chat = ChatOpenAI(model="m", base_url=url, api_key="none", max_retries=0, http_async_client=http)

        async def each(item):
            return {"answers": [(await chat.ainvoke(item)).content]}

        async def spread(state):
            return [Send("each", item) for item in state["items"]]

        builder = StateGraph(State).add_node("each", each).add_conditional_edges(START, spread).add_edge("each", END)
        with tempfile.TemporaryDirectory() as folder:
            async with AsyncSqliteSaver.from_conn_string(f"{folder}/db") as saver:
                graph = builder.compile(checkpointer=saver)
                for size in (64, width):
                    items, began = [f"item {number}" for number in range(size)], time.perf_counter()
                    state = await graph.ainvoke({"items": items}, {"configurable": {"thread_id": str(size)}})
                    seconds = time.perf_counter() - began
                    assert state["answers"] == [f"answer: {item}" for item in items]
    print(round(seconds, 2))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2])))
