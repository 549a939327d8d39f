"""SmolLM2 on real Ollama, on real llama.cpp and embedded."""

import os
import shutil
import subprocess

import pytest
from helpers import PNG, cli, ending, serving, source_weights, write

import acc_ray as acc

OLLAMA = acc.Model("ollama", model="smol", context_window=1024, temperature=0)
LLAMA = acc.Model("openai_compat", model="smol", base_url="http://127.0.0.1:8080/v1", temperature=0)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """The server, and the GGUF file that it made of the weights."""
    folder = tmp_path_factory.mktemp("ollama")
    options = {"env": {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}, "cwd": folder}
    (folder / "weights").mkdir()
    for file in source_weights():
        shutil.copyfile(file, folder / "weights" / file.name)
    write(folder / "Modelfile", "FROM ./weights")
    with serving(["ollama", "serve"], 11434, stderr=subprocess.DEVNULL, **options):
        subprocess.run(["ollama", "create", "smol"], check=True, capture_output=True, **options)
        yield max(folder.glob(".ollama/models/blobs/*"), key=lambda blob: blob.stat().st_size)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def llama(ollama):
    command = ["llama-server", "--offline", "--model", ollama, "--port", 8080, "--ctx-size", 1024, "--parallel", 1]
    with serving(command, 8080, stderr=subprocess.DEVNULL):
        yield


@pytest.mark.parametrize("on", [OLLAMA, LLAMA.but(max_retries=8), acc.Model()], ids=["ollama", "llama.cpp", "embedded"])
def test_a_task_with_a_tool_completes(start, llama, workspace, on):
    write(workspace / "pin.txt", "The PIN is 8302.")
    team = start("fs_read", on=on, require=["fs_read"])
    result = team.submit("clerk", "Read pin.txt. What is the PIN?").result(200)
    assert (result.tool_calls[0].args, result.tool_calls[0].status) == ({"path": "pin.txt"}, "ok")
    assert "8302" in result.output


def test_ollama_cuts_no_prompt_and_pretends_to_see_no_image(start, ollama):
    team = start(on=OLLAMA)
    assert ending(team, "word " * 1500).reason == "context_overflow"
    assert "cannot see images" in ending(team, images=[PNG]).detail


def test_init_offers_it_and_doctor_has_it_call_a_tool(ollama, monkeypatch):
    monkeypatch.delenv("OLLAMA_HOST")
    assert "with smol:latest" in cli("init", "offered").stdout
    cli("init", "--ollama", "smol")
    assert "called a tool under a schema" in cli("doctor").stdout
