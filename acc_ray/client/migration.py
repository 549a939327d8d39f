"""`acc journal migrate`."""

from contextlib import closing

from acc_ray.config.project import Project
from acc_ray.core.errors import AccError
from acc_ray.journal import migration
from acc_ray.journal.home import WRAPPING_KEY, Home
from acc_ray.journal.journal import Journal
from acc_ray.runtime.holder import holder_of


def migrate(url: str | None) -> str:
    """To PostgreSQL, or with no URL to SQLite in the home. Says what is left to do."""
    project = Project.load()
    home = project.home(None, None)
    if (remembered := Home.at(home.path)).marker.exists() and url and url == project.settings.journal.url:
        home = project.home(None, None, remembered.database.url) if remembered.database else remembered
    with closing(Journal.open(home)) as source:
        name = source.control().name
        target = project.home(name, home.path, url) if url else Home(home.path)
        project.check_storage(target, ())
        target.create()
        with source.db.starting():
            if holder := holder_of(source):
                raise AccError(f"{name} is running on {holder}. Stop it first with `acc down`.")
            found = migration.migrate(source, target)
    old = f"{source.db}" if home.database else f"journal.db and keys/ in {home.path}"
    setting = "Set journal.url or ACC_JOURNAL_URL to the new place" if url else "Unset journal.url and ACC_JOURNAL_URL"
    if target.database and not target.database.key:
        setting += f", and {WRAPPING_KEY} to the secret in {target.path / 'journal-key'}, which now wraps its keys"
    return (
        f"Moved {name}, and verified its {found.events:,} events. {setting}, then run `acc up`.\n"
        f"The old copy takes no more writes, and forgetting does not reach it. Remove it when you wish: {old}."
    )
