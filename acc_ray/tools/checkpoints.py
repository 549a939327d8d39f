"""A file as it was before an edit. It is stored encrypted, since it must come back exact and so cannot be masked."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from acc_ray.core import events as ev
from acc_ray.core.errors import JournalDamaged, ToolError
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.journal import Journal
from acc_ray.journal.vault import CHECKPOINTS
from acc_ray.tools.workspace import Workspace

NONCE_BYTES = 12


def save(journal: Journal, workspace: Workspace, path: str) -> tuple[ev.SavedFile, list[bytes]]:
    """The record of the file, and the artifact to commit with it. No other event can refer to that artifact."""
    if ".git" in path.lower().split("/"):
        raise ToolError(f"{path}: Git runs what its own folder holds, so nothing there can be edited.")
    content, mode = workspace.load(path)
    if content is None:
        return ev.SavedFile(str(workspace.root), path), []
    sealed = (nonce := os.urandom(NONCE_BYTES)) + _cipher(journal).encrypt(nonce, content, None)
    return ev.SavedFile(str(workspace.root), path, artifact_digest(sealed), len(content), mode), [sealed]


def content_of(journal: Journal, file: ev.SavedFile) -> bytes | None:
    if file.artifact is None:
        return None
    sealed = journal.artifact(file.artifact)
    try:
        return _cipher(journal).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None)
    except InvalidTag:
        raise JournalDamaged(
            f"keys/{CHECKPOINTS}.key is not this checkpoint's key. Restore it from a backup."
        ) from None


def _cipher(journal: Journal) -> AESGCM:
    return AESGCM(journal.vault.secret(CHECKPOINTS))
