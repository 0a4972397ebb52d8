"""What the sections of a config share: how they are checked, and the types of their values."""

import contextlib
import re
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
from pydantic import Field

from jaxvars._support.spelling import did_you_mean

_REFERENCE = r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*"


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _allow_quotes(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        """Where a key does not take text, a quoted number or truth value is that value."""
        if not isinstance(value, str | list):
            return check(value)
        try:
            return check(value)
        except pydantic.ValidationError:
            return check(_unquoted(value))


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unquoted, value))
    for parse in (int, float, {"true": True, "false": False}.__getitem__):
        with contextlib.suppress(ValueError, KeyError, AttributeError):
            return parse(value.strip().lower())
    return value


def is_reference(text: str | None) -> bool:
    """Whether a value has the form `module:function`."""
    return bool(text and re.fullmatch(_REFERENCE, text))


def one_of(*names: str) -> pydantic.AfterValidator:
    """Allows one of `names`, or a `module:function`."""

    def check(value: str) -> str:
        if value not in names and not re.fullmatch(_REFERENCE, value):
            choices = "".join(f"{name!r}, " for name in names) + "or " * bool(names)
            raise ValueError(f"Use {choices}module:function.{did_you_mean(value, names)}")
        return value

    return pydantic.AfterValidator(check)


#: A column may be named 2024, which YAML reads as a number.
Text = Annotated[str, pydantic.BeforeValidator(lambda x: str(x) if type(x) in (int, float) else x)]
Texts = Annotated[
    list[Text], pydantic.BeforeValidator(lambda x: [x] if type(x) in (str, int) else x)
]
Reference = Annotated[str, one_of()]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[int, Field(ge=1, le=2**20)]
