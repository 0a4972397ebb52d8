"""Preprocessing as earlier formats of a run folder had it."""

import json

from jaxvars._command.data import preparing
from jaxvars._command.data.rules import Rules
from jaxvars._command.runs import migrations


def begun_in(version, config):
    """The rows of a run that begins by the rules of that format."""
    rules = Rules(**migrations.preprocessing_values({"version": version})["rules"])
    return preparing._prepare_by(rules, config, None, is_own=False)


def as_stored_by_version_3(preprocessing):
    """Read back without the fields that version 4 added."""
    added = {"rules", "unit", "keeps_marks", "last_year", "skips_mistakes"}
    fields = json.loads(
        preprocessing.model_dump_json(),
        object_hook=lambda x: {name: value for name, value in x.items() if name not in added},
    )
    return preparing.Preprocessing(**migrations.preprocessing_values({**fields, "version": 3}))
