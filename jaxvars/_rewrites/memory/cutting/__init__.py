"""Computing a block of a value from blocks of its sources, for any jaxpr that allows it."""
