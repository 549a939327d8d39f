"""`init`."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from acc_ray.cli.output import say
from acc_ray.core.errors import BadInput, ModelError, suggest

_CONFIG = """\
agent:
  collective_id: "{name}"

{llm}
# Every role under roles/ starts, unless you list some:
# agents:
#   - role: assistant
#     replicas: 2
"""
_EMBEDDED = """\
# With no `llm`, the embedded model runs on this machine's processor. For a server:
# llm:
#   backend: openai_compat  # or ollama, anthropic
#   base_url: http://127.0.0.1:8000/v1
#   model: your-model
#   api_key_env: LLM_API_KEY
"""
_OLLAMA = "llm:\n  backend: ollama\n  model: {}\n  base_url: {}\n"


def init(
    folder: Annotated[Path, typer.Argument(help="Where to put the project.")] = Path(),
    ollama: Annotated[str | None, typer.Option(metavar="MODEL", help="Use this model of a running Ollama.")] = None,
) -> None:
    """Write acc-config.yaml and a first role. If Ollama is running, it offers to use that."""
    from acc_ray.config.project import CONFIG_NAME, DEFAULT_ROLE, checked_collective
    from acc_ray.config.settings import DEFAULT_COLLECTIVE
    from acc_ray.shipped import SHIPPED

    role = Path("roles", DEFAULT_ROLE, "role.yaml")
    # Named after its folder, since two projects of one name would share a home.
    of_folder = re.sub(r"[^A-Za-z0-9]+", "-", folder.resolve().name).strip("-")[:63]
    name = checked_collective(os.environ.get("ACC_COLLECTIVE_ID") or of_folder or DEFAULT_COLLECTIVE)
    if (is_kept := (folder / CONFIG_NAME).exists()) and ollama:
        raise BadInput(f"{folder / CONFIG_NAME} exists. Set llm.backend to ollama and llm.model to {ollama} in it.")
    chosen = None if is_kept else _choose_ollama(ollama)
    llm = _OLLAMA.format(*map(json.dumps, chosen)) if chosen else _EMBEDDED
    for path, text in (
        (folder / CONFIG_NAME, _CONFIG.format(name=name, llm=llm)),
        (folder / role, (SHIPPED / role).read_text()),
    ):
        if path.exists():
            say(f"Kept {path}")
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise BadInput(f"{path} cannot be written: {error.strerror}. Choose another folder.") from None
        say(f"Wrote {path}")
    say(f'Next, in that folder: acc run {DEFAULT_ROLE} "Say hello"')


def _choose_ollama(wanted: str | None) -> tuple[str, str] | None:
    """A model of the Ollama on this machine, and its address, if a person asks for one or accepts the offer."""
    from acc_ray.core.display import inert

    url, installed = _running_ollama()
    if wanted:
        if installed is None:
            raise BadInput(f"No Ollama answers at {url}. Start it with `ollama serve`, or set OLLAMA_HOST.")
        if wanted not in installed and f"{wanted}:latest" not in installed:
            raise BadInput(f"Ollama has no model {wanted!r}. {suggest(wanted, installed)}")
        return wanted, url
    if not installed:
        return None
    say(f"Ollama runs at {url}, with {', '.join(installed)}.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        say("To use it, set `llm` in the configuration, or make the project with `acc init --ollama MODEL`.")
        return None
    while (answer := typer.prompt("Which model, or `no` for the embedded one?", inert(installed[0]))) != "no":
        if answer in installed or f"{answer}:latest" in installed:
            return answer, url
        say(suggest(answer, [*installed, "no"]))
    return None


def _running_ollama() -> tuple[str, list[str] | None]:
    import asyncio

    from acc_ray.core.models import OLLAMA_URL, Model
    from acc_ray.models.ollama import Ollama

    # OLLAMA_HOST, as Ollama's own command reads it.
    url = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/").replace("0.0.0.0", "127.0.0.1") or OLLAMA_URL
    if "://" not in url:
        url = f"http://{'127.0.0.1' * url.startswith(':')}{url}" + ("" if re.search(r":\d+$", url) else ":11434")

    async def ask() -> list[str]:
        server = Ollama(Model("ollama", model="any", base_url=url, request_timeout_s=2))
        try:
            return await server.installed()
        finally:
            await server.close()

    try:
        return url, asyncio.run(ask())
    except (ModelError, BadInput):
        return url, None
