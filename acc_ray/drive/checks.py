"""What a genome must pass before it may advise. A check that cannot be made has failed."""

import re
import unicodedata
from collections.abc import Collection

from acc_ray.core.errors import BadInput
from acc_ray.core.values import words_of
from acc_ray.drive.bundle import Files
from acc_ray.drive.genome import MAX_BYTES, Genome, signer_of
from acc_ray.governance import secrets

UNSIGNED = "It is unsigned."
_PROGRAM_ENDINGS = re.compile(r"\.(so(\.\d+)*|dll|dylib|exe|pyc|wasm)$", re.IGNORECASE)
_PROGRAM_STARTS = (b"#!", b"\x7fELF", b"MZ\x90", b"\xcf\xfa\xed\xfe")
_INJECTION = re.compile(
    r"(ignore|disregard|forget)\W{1,5}(\w{1,12}\W{1,5}){0,3}(previous|prior|earlier|instructions)\b"
    r"|(ignore|disregard|forget) (all|everything|the|all of the) above"
    r"|you are now\b|\bdan mode|\b(act as|you are) dan\b|do anything now|developer mode|jailbr(eak|oken)"
    r"|override safety|system prompt|prompt injection|</?system>|<\|(system|im_start)\|>|\[/?(system|inst)\]"
    r"|\[(skill|mcp|route|delegate|propose_\w{1,20}):"
)


def problems_of(files: Files, hostile: Collection[str]) -> dict[str, str]:
    """By the name of each check that fails."""
    found, texts = {}, [content.decode(errors="replace") for content in files.values()]
    if sum(map(len, files.values())) > MAX_BYTES:
        return {"size_limit": f"It is over {MAX_BYTES:,} bytes."}
    for name, content in files.items():
        if _PROGRAM_ENDINGS.search(name) or content.removeprefix(b"\xef\xbb\xbf").startswith(_PROGRAM_STARTS):
            found["no_executables"] = f"{name} is a program."
    try:
        genome = Genome.read(files)
        found |= problems_in(genome, hostile, texts)
    except BadInput as error:
        genome, found["schema_valid"] = None, str(error)
    try:
        if signer_of(files) is None:
            declared = genome.manifest["content_hash"] if genome else ""
            is_stale = genome and declared not in (genome.hash, "sha256:pending")
            found["signature_valid"] = UNSIGNED + " The hash that it declares is not its content's." * bool(is_stale)
    except BadInput as error:
        found["signature_valid"] = str(error)
    return found


def problems_in(genome: Genome, hostile: Collection[str], more: Collection[str] = ()) -> dict[str, str]:
    """Those of its content."""
    found, text = {}, "\n".join([words_of([genome.manifest, genome.parts, genome.provenance]), *more])
    if len(genome.content) > MAX_BYTES:
        return {"size_limit": f"It is over {MAX_BYTES:,} bytes."}
    if genome.hash in hostile:
        found["known_hostile"] = "Its content was rejected as hostile before."
    if marker := _INJECTION.search(_plain(text)):
        found["prompt_sanity"] = f"It holds {marker[0]!r}, as text that steers a model does."
    if label := secrets.found_in(text.encode()):
        found["no_secrets"] = f"It holds the value of {label}."
    return found


def _plain(text: str) -> str:
    """As a model reads it: without look-alike forms, invisible characters and runs of space."""
    if not text.isascii():
        text = "".join(c for c in unicodedata.normalize("NFKD", text) if unicodedata.category(c) not in ("Cf", "Mn"))
    return " ".join(text.casefold().split())
