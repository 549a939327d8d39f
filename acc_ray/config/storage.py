"""Telling the folders that last from those that go with a job or a pod."""

from pathlib import Path

from acc_ray.core.errors import BadInput

MOUNTS = Path("/proc/self/mountinfo")
_IN_MEMORY_OR_IMAGE = ("overlay", "fuse-overlayfs", "fuse.fuse-overlayfs", "tmpfs", "ramfs")


def job_folder(path: Path) -> Path | None:
    """The copy of a job's working directory that the path is in, if any. Ray removes it after the job."""
    path = path.resolve()
    return next((each for each in (path, *path.parents) if each.parent.name == "working_dir_files"), None)


def check_outlasts_job(what: str, path: Path) -> None:
    if folder := job_folder(path):
        raise BadInput(
            f"{what}, {path.resolve().relative_to(folder)}, is in the job's working directory, which Ray removes. "
            "Give the full path of a place that lasts."
        )


def check_outlasts_pod(what: str, path: Path, otherwise: str = "") -> None:
    mounts = {}
    for line in MOUNTS.read_text(errors="replace").splitlines():
        fields = line.split()
        mounts[Path(fields[4].replace(r"\040", " "))] = fields[3], fields[fields.index("-") + 1]
    point = next(each for each in (path.resolve(), *path.resolve().parents) if each in mounts or each == Path("/"))
    source, kind = mounts.get(point, ("", ""))
    if point == Path("/") or kind in _IN_MEMORY_OR_IMAGE or "kubernetes.io~empty-dir" in source:
        raise BadInput(f"{what}, {path}, would vanish with its pod. Put it on a persistent volume{otherwise}.")
