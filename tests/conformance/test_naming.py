"""Replays what TensorFlow names variables."""

import builtins

import pytest

import jaxvars as jv
from tests.helpers import table

MESSAGES = {
    "already_exists": "already exists",
    "not_found": "no such variable|taken by an eager",
    "taken_by_variable": "taken by an eager",
    "shape_mismatch": "declared with shape",
    "invalid_name": "not a valid name",
    "reuse_needs_name": "Pass the scope's name",
    "scope_needs_name": "needs a name",
    "shape_required": "needs a shape",
}

# TensorFlow ignores letter case when it looks for a free name. Here, case counts.
CASE_COUNTS = {
    "unique-ignores-case": ["mu", "MU", "variable", "Variable"],
    "get-ignores-case": ["mu", "MU"],
}


def declarations(program):
    for node in program:
        yield from declarations(node["body"]) if "body" in node else [node]


def expected(case):
    """TensorFlow's result, up to a `get_variable` on a name that an eager `variable` took.

    TensorFlow gives that one a suffix. Here it raises.
    """
    expect = CASE_COUNTS.get(case["id"], case["expect"])
    names, taken = expect if isinstance(expect, list) else expect["names_before"], set()
    for position, (node, name) in enumerate(
        zip(declarations(case["program"]), names, strict=False)
    ):
        if "variable" in node:
            taken.add(name)
        elif not name.endswith(node["get_variable"]) and name.rpartition("_")[0] in taken:
            error = {"type": "ValueError", "cause": "taken_by_variable"}
            return {"error": error, "names_before": names[:position]}
    return expect


def play(program, names):
    for node in program:
        if "name_scope" in node:
            with jv.name_scope(node["name_scope"]):
                play(node["body"], names)
        elif "variable_scope" in node:
            with jv.variable_scope(node["variable_scope"], node["default_name"], node["reuse"]):
                play(node["body"], names)
        elif "get_variable" in node:
            names.append(jv.get_variable(node["get_variable"], node["shape"]).name)
        else:
            names.append(jv.variable(0.0, name=node["variable"]).name)


@pytest.mark.parametrize("case", table("naming"))
def test_names_match_tensorflow(case):
    expect, names = expected(case), []
    if isinstance(expect, list):
        play(case["program"], names)
        assert names == expect
    else:
        error = expect["error"]
        with pytest.raises(getattr(builtins, error["type"]), match=MESSAGES[error["cause"]]):
            play(case["program"], names)
        assert names == expect["names_before"]
