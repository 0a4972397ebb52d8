"""What a run fixes when it begins, though no key of its config says it."""

import dataclasses

import pydantic

from jaxvars._support.text import encoding_of
from jaxvars._tables.reading.files import Guess, Rows, with_integers_rounded
from jaxvars._tables.reading.table import Table


class Rules(pydantic.BaseModel, frozen=True):
    """A new run has the defaults. A stored one may have others, and goes on by its own."""

    #: Long integers count as the nearest float, and inputs are cast to `precision` as they are.
    rounds_inputs: bool = False
    #: See `Table.naive_reading`.
    reads_naively: bool = False
    #: Every row that the reading gives is data, even one of totals.
    takes_all_rows: bool = False
    #: Counters and IDs were left out, and every column that is not used is listed.
    screens_columns: bool = True
    #: A classifier is also scored by its balanced accuracy and its AUC.
    scores_by_class: bool = True
    #: A config that did not set `data.features` asked for plain ones.
    plain_by_default: bool = False
    #: Under LoRA, batch statistics are held, and constraints and regularizers see the update.
    lora_governs_base: bool = True
    #: LoRA adapts each layer that Flax has stacked, and not the stack as one weight.
    lora_parts_stacks: bool = True
    guess_encoding: Guess = pydantic.Field(default=encoding_of, exclude=True)

    def for_later_run(self) -> "Rules":
        """The rules of a run that takes over these columns, whose cells must be read as before."""
        return Rules(reads_naively=self.reads_naively, guess_encoding=self.guess_encoding)

    def apply(self, rows: Rows) -> Rows:
        """A file's rows as these rules read them."""
        if isinstance(rows, Table):
            naive = rows.naively() if self.reads_naively else rows
            # Where that reading loses rows, only a run that began without them must go on so.
            rows = naive if self.takes_all_rows or len(naive) == len(rows) else rows
            rows = dataclasses.replace(rows, naive_reading=None)
        return with_integers_rounded(rows) if self.rounds_inputs else rows
