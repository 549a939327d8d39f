"""Building and testing a project's own Rego with `opa`. It becomes a module apart, so it can only add to the gate."""

import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from acc_ray.core.errors import AccError, BadInput
from acc_ray.core.values import digest_of
from acc_ray.governance.wasm import USERS_ENTRY, Instance, Policy, PolicyError

FOLDER, BUILT = "policy", "policy.wasm"
_ENTRY = """
package acc.entry

decision := {"deny": [id | some id in data.acc.policy.deny], "ask": [id | some id in data.acc.policy.ask]}
"""


def build(folder: Path) -> Path:
    sources = _sources(folder)
    if not sources:
        raise BadInput(f"There is no Rego in {folder}. Write a file with `package acc.policy`.")
    with tempfile.TemporaryDirectory() as scratch:
        (entry := Path(scratch, "entry.rego")).write_text(_ENTRY)
        bundle = Path(scratch, "bundle.tar.gz")
        _check_defines_a_rule(sources)
        _opa("build", "--target", "wasm", "--entrypoint", USERS_ENTRY, "--output", bundle, entry, *sources)
        with tarfile.open(bundle) as archive:
            wasm = archive.extractfile("/policy.wasm").read() + _stamp(sources)  # type: ignore[union-attr]
    check_is_users(wasm)
    (folder / BUILT).write_bytes(wasm)
    return folder / BUILT


def built(folder: Path) -> bytes | None:
    """Raises if it is not that of the Rego beside it: a policy that is silently out of date would protect nothing."""
    sources, path = _sources(folder), folder / BUILT
    wasm = path.read_bytes() if path.exists() else None
    is_ours = any(b"acc.policy" in source.read_bytes() for source in sources)
    if is_ours and not (wasm and wasm.endswith(_stamp(sources))):
        raise BadInput(f"The Rego in {folder} is not built, or has changed since. Run `acc policy build`.")
    return wasm


def check_is_users(wasm: bytes, cache: Path | None = None) -> None:
    try:
        entries = Instance(Policy.of(wasm, cache), {}).entry_points
    except PolicyError as error:
        raise BadInput(f"{BUILT}: {error}") from None
    if USERS_ENTRY not in entries:
        raise BadInput(f"{BUILT} was not made by `acc policy build`. Run that.")


def test(folder: Path) -> tuple[bool, str]:
    done = subprocess.run([_program(), "test", "--verbose", folder], capture_output=True, text=True)
    if "PASS" not in done.stdout and not done.returncode:
        raise BadInput(f"There is no test in {folder}. Write rules named test_... in a file that ends in _test.rego.")
    return done.returncode == 0, (done.stdout + done.stderr).strip()


def _check_defines_a_rule(sources: list[Path]) -> None:
    """Rego takes a misspelt package in silence."""
    texts = {source: source.read_text(encoding="utf-8-sig", errors="replace") for source in sources}
    deciding = {source: text for source, text in texts.items() if re.search(r"^(deny|ask)\b", text, re.MULTILINE)}
    for source, text in (deciding or texts).items():
        is_placed = re.search(r"^package acc\.policy\s*(#.*)?$", text, re.MULTILINE)
        if not (deciding and is_placed) or re.search(r"^(deny|ask)\b(?!\s+contains)", text, re.MULTILINE):
            raise BadInput(
                f'{source} decides nothing. In `package acc.policy`, write `deny contains "ID" if ...`, or `ask`.'
            )


def _sources(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.rego") if not path.name.endswith("_test.rego"))


def _stamp(sources: list[Path]) -> bytes:
    """A custom section of WASM, whose name is the digest of the sources, whatever their line ends."""
    name = digest_of([source.read_bytes().replace(b"\r\n", b"\n") for source in sources]).encode()
    return bytes([0, len(name) + 1, len(name)]) + name


def _opa(*words: str | Path) -> str:
    done = subprocess.run([_program(), *words], capture_output=True, text=True)
    if done.returncode:
        raise BadInput(f"opa: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def _program() -> str:
    if not (found := shutil.which("opa")):
        raise AccError("The program opa is not installed. Get it from conda-forge, or from openpolicyagent.org.")
    return found
