"""A pack's detached signature: Ed25519 by ourselves, and any other kind through the cosign program."""

import os
import shutil
import subprocess
import tempfile
from base64 import b64decode, b64encode
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from acc_ray.core.catalogs import Signer
from acc_ray.core.errors import BadInput
from acc_ray.drive.packs.pack import read_limited
from acc_ray.journal.home import write_named

COSIGN_TIMEOUT = 120


def new_key(path: Path) -> Path:
    """Returns the path of its public half."""
    if path.exists() or (public := path.with_name(f"{path.stem}.pub")).exists() or public == path:
        raise BadInput(f"{path} or its .pub exists, and is left as it is. Name another file.")
    key = Ed25519PrivateKey.generate()
    write_named(path, key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    write_named(public, key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))
    return public


def sign(archive: bytes, key_file: Path) -> bytes:
    if b"ENCRYPTED SIGSTORE" in (text := read_limited(key_file)) or b"ENCRYPTED COSIGN" in text:
        offline = ["--tlog-upload=false", "--use-signing-config=false", "--new-bundle-format=false", "--yes"]
        return _cosign(["sign-blob", *offline], {"key": text}, archive).strip()
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := pem.load_pem_private_key(text, None), Ed25519PrivateKey):
            return b64encode(key.sign(archive))
    raise BadInput(f"{key_file} is neither an Ed25519 private key nor one of cosign's. `acc pkg keygen` makes one.")


def verified(archive: bytes, signature: bytes, signer: Signer) -> str:
    """Says who signed it, or raises BadInput. The signature may also be one of cosign's bundles."""
    if not signature.strip():
        raise BadInput("It has no signature.")
    given = {"bundle" if signature.lstrip().startswith(b"{") else "signature": signature.strip()}
    if not signer.key:
        who = [
            f"--certificate-oidc-issuer={signer.issuer}",
            f"--certificate-identity-regexp=^(?:{signer.subject_pattern})$",
        ]
        _cosign(["verify-blob", *who], given, archive)
        return f"{signer.subject_pattern} at {signer.issuer}"
    try:
        key = pem.load_pem_public_key(signer.key.encode())
    except (ValueError, UnsupportedAlgorithm):
        raise BadInput("The signer's key is no public key in PEM. Name the .pub file.") from None
    name = f"key {sha256(key.public_bytes(pem.Encoding.DER, pem.PublicFormat.SubjectPublicKeyInfo)).hexdigest()[:16]}"
    if not isinstance(key, Ed25519PublicKey):
        _cosign(
            ["verify-blob", "--insecure-ignore-tlog"], given | {"key": signer.key.encode()}, archive
        )  # a key needs no log
        return name
    try:
        key.verify(b64decode(signature), archive)
    except (InvalidSignature, ValueError):
        raise BadInput(f"It is not signed by {name}: it was changed, or another signed it.") from None
    return name


def _cosign(words: list[str], files: dict[str, bytes], archive: bytes) -> bytes:
    if not (program := shutil.which("cosign")):
        raise BadInput("This kind of signature needs the program cosign. Install it.")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files | {"pack": archive}).items():
            Path(folder, name).write_bytes(content)
        command = [program, *words, *(f"--{name}={folder}/{name}" for name in files), f"{folder}/pack"]
        try:
            done = subprocess.run(
                command, capture_output=True, timeout=COSIGN_TIMEOUT, env={"COSIGN_PASSWORD": ""} | os.environ
            )
        except subprocess.TimeoutExpired:
            raise BadInput(f"cosign gave no answer in {COSIGN_TIMEOUT} s.") from None
    if done.returncode:
        raise BadInput(
            f"cosign does not accept it: {done.stderr.decode(errors='replace').strip().rpartition(chr(10))[2]:.300}"
        )
    return done.stdout
