"""The `data` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jaxvars._tables.section import Fraction, Positive, Section, Size, Text, Texts, one_of

#: The keys that only say how to read a table.
FOR_TABLES = (
    "label row column ignore categorical numeric missing drop_unlabelled columns sheet "
    "date_order".split()
)


class DataConfig(Section):
    name: Annotated[str, one_of("digits", "fashion_mnist", "file")] = "digits"
    path: Text | None = None
    test_path: Text | None = None
    label: Text | None = None
    row: Text | None = None
    column: Text | None = None
    holdout: Fraction = 0.2
    task: Literal["auto", "classification", "regression", "sequence"] = "auto"
    stream: bool = False
    classes: Annotated[int, Field(ge=2, le=2**24)] | None = None
    scale: bool = True
    features: Literal["plain", "rich", "auto"] = "auto"
    ignore: Texts = []
    categorical: Texts = []
    numeric: Texts = []
    missing: Texts | None = None
    drop_unlabelled: bool = False
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    columns: Texts = []
    sheet: Text | None = None
    max_gb: Positive = 16.0
    max_length: Size | None = None
    too_long: Literal["refuse", "skip", "cut"] = "refuse"
    options: dict[str, Any] = {}

    @property
    def is_raw(self) -> bool:
        """Whether features and labels reach the model as they are."""
        return self.stream or self.task == "sequence"
