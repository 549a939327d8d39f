"""A genome, in AgentDrive's folder format and with its content hash."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from acc_ray.core.errors import BadInput
from acc_ray.core.keys import Key, is_signed
from acc_ray.core.spec import explain
from acc_ray.core.values import Json, JsonObject, as_text, parse_json, words_of
from acc_ray.drive.bundle import Files, mapping_in, tree_hash

MAX_BYTES, ADVICE_CHARS, ABOUT_CHARS = 5 * 2**20, 1500, 1000
SIGNATURE, MANIFESTS = "signature.json", ("manifest.yaml", "manifest.json", "manifest.yml")
LAST_WRITE = "last-write"
_PLACES = {  # the first that is there counts
    "framework": ("framework.yaml", "framework.json", "framework.yml"),
    "reasoning_patterns": ("reasoning/reasoning_patterns.json", "reasoning_patterns.json"),
    "tool_compositions": ("tools/tool_compositions.json", "tool_compositions.json"),
    "evaluations": ("evaluations/reference-evals.json", "evaluations.json", "reference-evals.json"),
}
_PROVENANCE = ("provenance/provenance.json", "provenance.json")


class _Manifest(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$", max_length=160)]
    version: Annotated[str, Field(pattern=r"^[\w.+-]*[0-9][\w.+-]*$", max_length=60)]
    content_hash: str
    created: str
    last_improved: str | None = None
    authors: list[JsonObject] = []
    applicability: JsonObject = {}
    dependencies: JsonObject = {}
    evaluation_score: JsonObject = {}
    schema_version: str = "1.0"
    supersedes: list[str] = []
    merge_strategy: Literal["last-write", "crdt-counter", "crdt-set"] = "last-write"
    crdt_state: JsonObject | None = None


def _canonical(value: Json) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=str).encode()


def now_text() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Genome:
    """Advice on a kind of task. Make one with `Genome.of`."""

    manifest: JsonObject
    parts: JsonObject
    provenance: JsonObject = field(default_factory=dict)

    @classmethod
    def of(
        cls, id: str, advice: str = "", *, about: str | Sequence[str], version: str = "1.0.0", **more: Any
    ) -> "Genome":
        """`about` is the kind of input that it is for. `more` are its other parts, and keys of its manifest."""
        parts = {name: more.pop(name, {}) for name in _PLACES}
        parts["framework"] = parts["framework"] | ({"advice": advice} if advice else {})
        if unknown := more.keys() - _Manifest.model_fields.keys():
            raise BadInput(f"A genome has no {min(unknown)!r}.")
        signatures = {"problem_signatures": [about] if isinstance(about, str) else [*about]}
        given = {"id": id, "version": version, "content_hash": "", "created": now_text(), "applicability": signatures}
        return cls.checked(given | more, parts, {})

    @classmethod
    def checked(cls, manifest: Json, parts: JsonObject, provenance: Json) -> "Genome":
        try:
            manifest, parts, provenance = parse_json(_canonical([manifest, parts, provenance]))
            genome = cls(_Manifest.model_validate(manifest).model_dump(), parts, provenance)
        except ValidationError as error:
            raise BadInput(f"The manifest: {explain(error)}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"It holds a value that JSON cannot: {error!s:.200}") from None
        state, strategy = genome.manifest["crdt_state"] or {}, genome.manifest["merge_strategy"]
        if strategy == "crdt-counter" and not all(type(n) is int and n >= 0 for n in state.values()):
            raise BadInput("The crdt_state of a counter has a whole number, from 0 up, for each writer.")
        members = state.get("members", [])
        if strategy == "crdt-set" and not (isinstance(members, list) and all(isinstance(m, str) for m in members)):
            raise BadInput("The crdt_state of a set has a list of texts under `members`.")
        if not all(isinstance(part, dict) for part in parts.values()):
            raise BadInput("Its framework and its other parts must hold keys and values.")
        return genome

    @classmethod
    def read(cls, files: Files) -> "Genome":
        def first(names: Sequence[str]) -> JsonObject:
            return next((mapping_in(files, name) for name in names if name in files), {})

        if not (manifest := first(MANIFESTS)):
            raise BadInput(f"It has no {' or '.join(MANIFESTS)}.")
        parts, provenance = {part: first(names) for part, names in _PLACES.items()}, first(_PROVENANCE)
        parts["framework"] = parts["framework"].get("framework", parts["framework"]) or {}
        if lines := files.get("reasoning/patterns.jsonl", b"").splitlines():
            patterns = [mapping_in({"patterns.json": line}, "patterns.json") for line in lines if line.strip()]
            parts["reasoning_patterns"].setdefault("patterns", patterns)
        if not provenance.get("lineage") and (
            lineage := files.get("provenance/lineage.json", b"").removeprefix(BOM_UTF8).strip()
        ):
            provenance |= mapping_in(
                {"lineage.json": b'{"lineage":%b}' % lineage if lineage[:1] == b"[" else lineage}, "lineage.json"
            )
        if isinstance(manifest := manifest.get("genome", manifest), dict):
            manifest = {key: value for key, value in manifest.items() if value is not None}
            text = next(files[name] for name in MANIFESTS if name in files)
            if isinstance(manifest.get("version"), float) and (written := re.search(rb'\bversion"?: *([0-9.]+)', text)):
                manifest["version"] = written[1].decode()  # 1.10 is not 1.1
        return cls.checked(manifest, parts, provenance)

    @property
    def id(self) -> str:
        return str(self.manifest["id"])

    @property
    def version(self) -> str:
        return str(self.manifest["version"])

    @cached_property
    def content(self) -> bytes:
        """What is hashed. Names, versions, authors and scores are not."""
        merging = {key: self.manifest[key] for key in ("merge_strategy", "crdt_state")}
        return _canonical(
            self.parts | (merging if merging != {"merge_strategy": LAST_WRITE, "crdt_state": None} else {})
        )

    @property
    def hash(self) -> str:
        return f"sha256:{sha256(self.content).hexdigest()}"

    @property
    def about(self) -> str:
        """The words by which it is found."""
        return words_of([[*self.manifest["applicability"].values()], re.sub(r"[._-]", " ", self.id)])[:ABOUT_CHARS]

    @property
    def advice(self) -> str:
        """What a model is shown of it. Its evaluations stay out."""
        framework, state = {**self.parts["framework"]}, self.manifest["crdt_state"]
        lines = [as_text(framework.pop(key)) for key in ("advice", "description") if framework.get(key)]
        for number, step in enumerate(steps if isinstance(steps := framework.pop("steps", []), list) else [steps], 1):
            said = [step.get("name"), step.get("description")] if isinstance(step, dict) else [step]
            lines.append(f"{number}. {': '.join(map(as_text, filter(None, said)))}")
        if state:
            lines.append(as_text(sum(state.values()) if self.manifest["merge_strategy"] == "crdt-counter" else state))
        rest = {key: value for key, value in framework.items() if key not in ("id", "version", "inputs")}
        lines += map(as_text, filter(None, [self.parts["reasoning_patterns"], self.parts["tool_compositions"], rest]))
        return "\n".join(lines)[:ADVICE_CHARS]

    def but(self, **changes: Json) -> "Genome":
        return replace(self, manifest=self.manifest | changes)

    def descended(self, parent: "Genome", relation: str) -> "Genome":
        entry = {"parent": f"{parent.id}@{parent.version}", "relation": relation, "timestamp": now_text()}
        earlier = lineage if isinstance(lineage := self.provenance.get("lineage"), list) else []
        return replace(self, provenance=self.provenance | {"lineage": [*earlier, entry]})

    def files(self) -> Files:
        """As JSON, which every reader takes for the same values."""
        held = {_PLACES[part][0].replace(".yaml", ".json"): value for part, value in self.parts.items() if value}
        held |= {"framework.json": {"framework": self.parts["framework"]}, _PROVENANCE[0]: self.provenance}
        held["manifest.json"] = self.manifest | {"content_hash": self.hash}
        return {name: json.dumps(value, indent=2).encode() + b"\n" for name, value in held.items()}


def signed(files: Files, key: Key, signer: str) -> Files:
    """The signature covers every file, and so the manifest too."""
    fields = {"algorithm": "ed25519", "public_key": key.public, "signer": signer}
    return files | {SIGNATURE: _canonical(fields | {"signature": key.sign(_message(files)).hex()})}


def signer_of(files: Files) -> str | None:
    """The key that signed exactly these files, or None if they are unsigned. Raises BadInput."""
    if SIGNATURE not in files or "public_key" not in mapping_in(files, SIGNATURE):  # AgentDrive's names no key
        return None
    match mapping_in(files, SIGNATURE):
        case {"algorithm": "ed25519", "public_key": str(key), "signature": str(signature)}:
            if re.fullmatch(r"[0-9a-f]{128}", signature) and is_signed(key, _message(files), bytes.fromhex(signature)):
                return str(key)
    raise BadInput("Its signature is not one of these files.")


def _message(files: Files) -> bytes:
    return f"acc-ray genome\0{tree_hash(files, [SIGNATURE])}".encode()
