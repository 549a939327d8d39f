"""Getting a model onto this machine: one download, one conversion, and no connection after that."""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from acc_ray.core.errors import BadInput, ModelError
from acc_ray.core.models import EMBEDDED_MODEL
from acc_ray.core.values import digest_of

SOURCE_FILES = ("config.json", "tokenizer.json", "model.safetensors")
EMBEDDER, EMBEDDER_FILES = "Xenova/all-MiniLM-L6-v2", ("tokenizer.json", "onnx/model_quantized.onnx")
CONVERSION = 1  # raise it when the converted graph changes


def prepare(name: str | None = None) -> Path:
    """The folder of the converted model. `name` is a repository, a folder of weights, or a converted folder."""
    name = name or EMBEDDED_MODEL
    local = Path(name).expanduser()
    return local if (local / "graph.onnx").is_file() else _converted(name, local)


def embedder_files(folder: str | None = None, download: bool = False) -> Path:
    """The folder of the default embedder: the one that is named, or else the cache's."""
    found = Path(folder) if folder else _target(EMBEDDER, EMBEDDER)
    if download and not folder:
        _build_once(found, lambda partial: [shutil.copy(file, partial) for file in _download(EMBEDDER, EMBEDDER_FILES)])
    if not all((found / Path(file).name).is_file() for file in EMBEDDER_FILES):
        raise ModelError(f"The embedder is not in {found}. Get it with `acc models pull --embedder`.")
    return found


def copy_to(ready: Path, into: Path) -> Path:
    try:
        return shutil.copytree(ready, into, dirs_exist_ok=True)
    except OSError as error:
        raise BadInput(f"The model cannot be copied to {into}: {error}") from None


def is_ready(name: str | None) -> bool:
    """Whether it can be used with no download."""
    name = name or EMBEDDED_MODEL
    return _is_folder(name) or _target(name, name).is_dir()


def _is_folder(name: str) -> bool:
    return Path(name).is_dir() or name.startswith(("/", ".", "~"))


def _target(name: str, identity: object) -> Path:
    cache = Path(os.environ.get("ACC_CACHE") or platformdirs.user_cache_dir("acc-ray"), "models")
    return cache / f"{Path(name).name}-{digest_of([identity, CONVERSION])[:12]}"


def _converted(name: str, local: Path) -> Path:
    is_folder = _is_folder(name)
    if is_folder and (missing := [file for file in SOURCE_FILES if not (local / file).is_file()]):
        raise BadInput(
            f"The model folder {local} lacks {', '.join(missing)}. Make one with `acc models pull --to DIR`."
        )
    identity = [str(local.resolve()), (local / SOURCE_FILES[-1]).stat().st_mtime] if is_folder else name
    target = _target(name, identity)
    _build_once(
        target, lambda partial: _convert(local if is_folder else _download(name, SOURCE_FILES)[0].parent, partial)
    )
    return target


def _build_once(target: Path, fill: Callable[[Path], object]) -> None:
    if target.is_dir():
        return
    cache, partial = target.parent, target.with_name(f".{target.name}")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                os.sync()  # the rename must not outlast the files in a power cut
                partial.rename(target)
    except OSError as error:
        raise ModelError(
            f"The model cannot be stored in {cache}: {error}. Set ACC_CACHE to a folder with room."
        ) from None


def _download(repository: str, files: Sequence[str]) -> list[Path]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    print(f"Fetching {repository} from huggingface.co. This happens once.", file=sys.stderr)
    try:
        return [Path(hf_hub_download(repository, file)) for file in files]
    except Exception as error:  # noqa: BLE001 - the hub's errors share no base
        option, key = (" --embedder", "embedding_model_path") if repository == EMBEDDER else ("", "model")
        raise ModelError(
            f"{repository} cannot be downloaded ({type(error).__name__}). Check the name and the network, or run "
            f"`acc models pull{option} --to DIR` on a connected machine and set llm.{key} to that folder."
        ) from None


def _convert(source: Path, target: Path) -> None:
    from acc_ray.models.embedded.convert import convert

    print("Converting the model for this machine. This happens once.", file=sys.stderr)
    try:
        convert(source, target)
    except (KeyError, ValueError) as error:
        raise BadInput(
            f"{source} is not a SmolLM2 Instruct model ({error}). Serve other models with vLLM or llama.cpp."
        ) from None
    for file in SOURCE_FILES[:-1]:
        shutil.copyfile(source / file, target / file)
