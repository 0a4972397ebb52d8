"""A mirrored variable in plain NumPy and Python loops, as an independent reference."""

import numpy as np


def divide(a, b):
    return np.trunc(a / b) if np.issubdtype(a.dtype, np.integer) else a / b


ELEMENTWISE = {
    "assign": lambda a, b: b,
    "update": lambda a, b: b,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": divide,
    "min": np.minimum,
    "max": np.maximum,
}


class Model:
    def __init__(self, initial, replicas, dtype, synchronization, aggregation):
        self.copies = np.array([initial] * replicas, dtype)
        self.on_read = synchronization.lower() == "on_read"
        self.aggregation = aggregation.lower()
        self.readable = not (self.on_read and self.aggregation == "none")

    def read(self):
        if self.on_read and self.aggregation in ("sum", "mean"):
            return getattr(self.copies, self.aggregation)(0)
        return self.copies[0]

    def write(self, operation, in_replica, *operands):
        """In a replica, each operand is a list with one entry per replica."""
        count = len(self.copies)
        for replica in range(count):
            if not in_replica:
                only_first = self.on_read and self.aggregation == "sum" and replica > 0
                self._apply(replica, operation, *([0] if only_first else operands))
            elif self.on_read or self.aggregation in ("none", "only_first_replica"):
                source = replica if self.on_read else 0
                self._apply(replica, operation, *(parts[source] for parts in operands))
            elif operation.startswith("assign"):
                self._apply(replica, operation, getattr(np, self.aggregation)(operands[0], axis=0))
            else:
                for indices, updates in zip(*operands, strict=True):
                    updates = np.divide(updates, count) if self.aggregation == "mean" else updates
                    self._apply(replica, operation, indices, updates)

    def _apply(self, replica, operation, *operands):
        fn = ELEMENTWISE[operation.rpartition("_")[2]]
        value = np.asarray(operands[-1], self.copies.dtype)
        if len(operands) == 1:
            self.copies[replica] = fn(self.copies[replica], value)
            return
        copy = self.copies[replica]
        for position, row in enumerate(operands[0]):
            if 0 <= row < len(copy):
                copy[row] = fn(copy[row], value[position] if value.ndim else value)
