"""HTTP against the Python client: throughput side by side, and the delay of the first streamed words."""

import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager

import aiohttp
import uvloop
from aiohttp import web
from harness import model_server
from rig import ACC

import acc_ray as acc
from acc_ray.runtime.holder import free_port

IN_FLIGHT, ROUNDS, STREAMS = 64, 3, 100
LOADS = {"small": (4000, "Please look up"), "20 kB": (1500, "lorem ipsum " * 1700)}


@acc.tool(effect="read")
async def lookup(key: str) -> str:
    """Look up a key."""
    return f"value-of-{key}"


@contextmanager
def served(home):
    with subprocess.Popen([ACC, "serve", "--home", home, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


async def rate(ask, count, words):
    numbers = iter(range(count))

    async def work():
        for number in numbers:
            assert await ask(f"{words} k{number}") == f"answer: value-of-k{number}"

    began = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))
    return count / (time.perf_counter() - began)


async def throughput(team, http):
    async def by_python(text):
        return (await team.arun("clerk", text)).output

    async def by_openai(text):
        body = {"model": "clerk", "messages": [{"role": "user", "content": text}]}
        async with http.post("/v1/chat/completions", json=body) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    async def by_a2a(text):
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}], "metadata": {"role": "clerk"}}
        async with http.post("/a2a/rest/message:send", json={"message": message}) as response:
            return (await response.json())["task"]["artifacts"][0]["parts"][0]["text"]

    ways = {"Python": by_python, "OpenAI": by_openai, "A2A": by_a2a}
    for name, (count, words) in LOADS.items():
        runs = [{way: await rate(ask, count, words) for way, ask in ways.items()} for _ in range(ROUNDS + 1)][1:]
        medians = {way: statistics.median(run[way] for run in runs) for way in ways}
        print(name, {way: f"{found:.0f}/s, {found / medians['Python']:.0%}" for way, found in medians.items()})


async def first_words(http, port):
    """From the moment at which the model's server writes them, by the same clock."""
    written = []

    async def model(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for delta, finish in (({"content": "Hello"}, None), ({"content": " there."}, "stop")):
            await asyncio.sleep(0.1)
            written.append(time.perf_counter())
            await response.write(
                f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n".encode()
            )
        await response.write(b"data: [DONE]\n\n")
        return response

    await (runner := web.ServerRunner(web.Server(model))).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    delays, body = [], {"model": "talker", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    for _ in range(STREAMS):
        async with http.post("/v1/chat/completions", json=body) as response:
            delays += [time.perf_counter() - written[-1] async for line in response.content if b"Hello" in line]
        assert len(written) == 2 * len(delays)
    await runner.cleanup()
    delays = sorted(delay * 1000 for delay in delays)
    print(
        f"first words, ms: p50 {delays[STREAMS // 2]:.1f}, p95 {delays[STREAMS * 95 // 100]:.1f}, max {delays[-1]:.1f}"
    )


async def measure(team, url, port):
    headers = {"Authorization": f"Bearer {team.access.token('bench')}", "A2A-Version": "1.0"}
    async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as http:
        await first_words(http, port)
        await throughput(team, http)


def main():
    os.environ["RAY_ADDRESS"], port = "local", free_port()
    talker = acc.Role(
        "talker", memory=False, model=acc.Model("openai_compat", model="m", base_url=f"http://127.0.0.1:{port}")
    )
    with tempfile.TemporaryDirectory(dir=".") as home, model_server() as url:
        roles, model = (
            [acc.Role("clerk", tools=[lookup], memory=False), talker],
            acc.Model("openai_compat", model="m", base_url=url),
        )
        with acc.start("bench", roles, model, home=home) as team, served(home) as gateway:
            uvloop.run(measure(team, gateway, port))


if __name__ == "__main__":
    main()
