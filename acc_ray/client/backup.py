"""Backing a collective up to a file, and restoring one from it."""

import os
import tempfile
from pathlib import Path

from acc_ray.client.channel import operator_name
from acc_ray.config.project import Project, StrPath
from acc_ray.core.errors import BadInput
from acc_ray.governance import secrets
from acc_ray.journal.backup import MAGIC, Backup, write_backup
from acc_ray.journal.journal import Journal
from acc_ray.journal.verify import Verification

PASSPHRASE, SHORTEST = "ACC_BACKUP_PASSPHRASE", 12


def back_up(journal: Journal, path: Path, passphrase: str | None) -> int:
    """Returns its number of events. The file is replaced whole or not at all."""
    if len(passphrase := _given(passphrase)) < SHORTEST:
        raise BadInput(f"The passphrase needs {SHORTEST} characters, since it guards the collective's keys.")
    try:
        if path.exists():
            with path.open("rb") as old:
                if old.read(len(MAGIC)) not in (MAGIC, b""):
                    raise BadInput(f"{path} is no backup, and is left as it is. Name another file.")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup-") as folder:
            with (new := Path(folder, "new")).open("wb") as file:
                new.chmod(0o600)
                header = write_backup(journal, file, passphrase)
                file.flush()
                os.fsync(file.fileno())
            new.replace(path)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from None
    return header.head.seq


def restore(
    path: StrPath, *, home: StrPath | None = None, journal: str | None = None, passphrase: str | None = None
) -> Verification:
    """Into a home or a database that has no collective. Start it afterwards as usual."""
    try:
        with Path(path).open("rb") as file:
            backup, project = Backup(file, _given(passphrase)), Project.load()
            if project.settings.agent.collective_id not in (None, name := backup.header.collective):
                raise BadInput(f"{path} is of the collective {name!r}. Pass --collective {name}.")
            project.check_storage(place := project.home(name, home, journal), ())
            place.create()
            return backup.restore(place, operator_name(None))
    except OSError as error:
        raise BadInput(f"{error.filename or path} cannot be used: {error.strerror}.") from None


def _given(passphrase: str | None) -> str:
    if not (passphrase := passphrase or secrets.read(PASSPHRASE)):
        raise BadInput(f"A backup is encrypted. Set {PASSPHRASE} or {PASSPHRASE}_FILE.")
    return passphrase
