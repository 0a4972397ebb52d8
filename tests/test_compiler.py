"""The marker `optimized` gives a test the compiler that users have."""

import os
import re
import subprocess
import sys

import pytest

PROGRAM = """
import jax, numpy as np
compiled = jax.jit(lambda x: jax.nn.softmax(x @ x.T).sort() + x).lower(np.eye(8)).compile()
print(compiled.as_text())
"""


def instructions(text):
    return sorted(re.findall(r"%([\w.-]+) = ", text))


@pytest.mark.slow
@pytest.mark.optimized
def test_a_marked_test_compiles_as_a_process_without_settings_does(capsys):
    settings = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS")
    plain = {name: value for name, value in os.environ.items() if name not in settings}
    expected = subprocess.check_output([sys.executable, "-c", PROGRAM], env=plain, text=True)
    exec(PROGRAM, {})
    assert instructions(capsys.readouterr().out) == instructions(expected) != []
