"""The base of everything that users declare, in Python or in YAML."""

from typing import Annotated, Any, ClassVar, Literal, Never, Self, dataclass_transform

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from acc_ray.core.errors import BadInput, suggest


def _secret_name(name: str) -> str:
    if not name.isidentifier():  # and the message leaves it out, since it may well be the secret
        raise ValueError("it takes the bare name of an environment variable, with no $, and not the key itself.")
    return name


LOWER = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
NAMES = BeforeValidator(lambda given: given.replace(",", " ").split() if isinstance(given, str) else given)
Effect = Annotated[Literal["read", "edit", "write"], LOWER]
Risk = Annotated[Literal["low", "medium", "high", "critical"], LOWER]
SecretName = Annotated[str, AfterValidator(_secret_name)]


def _with_unused(schema: dict[str, Any], spec: Any) -> None:
    schema["properties"] |= {key: {"description": "Accepted, with no effect."} for key in sorted(spec.unused_keys)}


@dataclass_transform(field_specifiers=(Field,))  # tells type checkers of the positional first field
class Spec(BaseModel):
    """Frozen and validated. The first field may be given by position."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, json_schema_extra=_with_unused
    )

    # Keys of ACC's files that are accepted here and have no effect.
    unused_keys: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, first: Any = None, /, *more: Never, **fields: Any) -> None:
        if more:
            raise BadInput(f"{type(self).__name__} takes one argument by position. Give the others by name.")
        if first is not None:
            fields[next(iter(type(self).model_fields))] = first
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise BadInput(explain(error)) from None

    def but(self, **changes: object) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields.keys() | cls.unused_keys
        for key in fields:
            if key not in known:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), known)}")
        return {key: value for key, value in fields.items() if key not in cls.unused_keys}


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, without its links and type names."""
    findings = []
    for finding in error.errors()[:5]:
        message = finding["msg"].removeprefix("Value error, ").replace("an instance of Sequence", "a list")
        may_be_secret = {"secrets", "api_key_env", "token_env", "env"} & {*finding["loc"]}
        if finding["type"] not in ("value_error", "missing") and not may_be_secret:
            message += f", not {finding['input']!r:.60}"
        place = ".".join(map(str, finding["loc"]))
        findings.append(f"{place}: {message}" if place else message)
    return "; ".join(findings)
