"""An export says nothing of the machine that made it."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars as jv
from tests.helpers import KEY


def test_no_file_of_an_export_holds_a_path(tmp_path):
    inner = jax.jit(lambda x: jax.lax.scan(lambda a, b: (jnp.sin(a) + b, a), x[0], x)[0])
    model = lambda x: jax.nn.relu(jax.vmap(inner)(x)) * jv.variable(2.0, name="w")  # noqa: E731
    x, before = np.ones((2, 3), "f4"), dict(jax.config.values)
    state = jv.transform(model).init(KEY, x)
    expected, _ = jax.jit(jv.transform(model).apply)(state, x)  # JAX keeps what it has lowered.
    (asset := tmp_path / "words.txt").write_text("a")
    jv.export.save(tmp_path / "export", state, {"f": (model, x)}, assets={"words.txt": asset})
    for file in filter(lambda path: path.is_file(), (tmp_path / "export").rglob("*")):
        assert [x for x in (b".py", bytes(tmp_path)) if x in file.read_bytes()] == [], file
    assert dict(jax.config.values) == before
    np.testing.assert_allclose(jv.export.load(tmp_path / "export")["f"](x), expected, rtol=1e-6)
