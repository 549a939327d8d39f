"""The hashes. A header is permanent; it holds only a salted digest of the body, so that a body can be erased."""

import struct
from hashlib import sha256

SALT_BYTES = 16
_numbers = struct.Struct("!Qd").pack


def body_digest(salt: bytes, body: bytes) -> bytes:
    return sha256(salt + body).digest()


def link(previous: bytes, seq: int, at: float, kind: str, task: str | None, writer: str, digest: bytes) -> bytes:
    return sha256(previous + _numbers(seq, at) + digest + f"{kind}\0{task or ''}\0{writer}".encode()).digest()


def commit_message(head_hash: bytes) -> bytes:
    return b"acc-ray commit\0" + head_hash


def artifact_digest(content: bytes) -> str:
    return sha256(content).hexdigest()
