"""Standing between running code and the JAX trace that it runs under."""

from typing import Any

import jax
from jax.extend import core


class Relay(jax.core.Trace):
    """Passes each operation on to the trace that is current when it is made. It has no tracers."""

    def __init__(self) -> None:
        super().__init__()
        with core.take_current_trace() as parent:
            self.parent_trace: Any = parent
        self.requires_low = self.parent_trace.requires_low

    def returned(self, results: Any) -> Any:
        """Each operation's results go through here."""
        return results

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        return self.returned(self.parent_trace.process_primitive(primitive, args, params))

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        return self.returned(self.parent_trace.process_custom_jvp_call(*args, **params))

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        return self.returned(self.parent_trace.process_custom_vjp_call(*args, **params))

    def process_call(self, *args: Any, **params: Any) -> Any:
        return self.returned(self.parent_trace.process_call(*args, **params))

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        return self.returned(self.parent_trace.process_shard_map(*args, **params))

    def stage_value(self, value: Any) -> Any:
        return self.returned(self.parent_trace.stage_value(value))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)
