"""Variables, scopes, state and the transformations that thread it.

The vocabulary, from the ground up:

- A *spec* is what a declaration fixes about a variable: name, shape, dtype, modes and placement.
- A `Variable` is a *handle*: a spec and no value.
- A *frame* holds the values that handles read and write. A store, an `init` and an `apply` each
  have a *root* frame. Each transformation inside adds a frame, with a *record* of what it did.
- The *context* is the current frame together with the open scopes.
- To *stage* a function is to trace it once into a pure program from the variables it reads to
  those it writes. Every transformation is `stage` plus one JAX primitive.
- A *block* is one array of a `State` or a store. Small variables share a block.
"""
