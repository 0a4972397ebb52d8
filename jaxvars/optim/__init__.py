"""Optimizers, whose slots and counters are ordinary named variables."""

from jaxvars.optim import schedules
from jaxvars.optim._loss_scale import DynamicLossScale
from jaxvars.optim._named import SGD, Adagrad, Adam, AdamW, Nadam, RMSProp
from jaxvars.optim._optimizer import Optimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "DynamicLossScale",
    "Nadam",
    "Optimizer",
    "RMSProp",
    "schedules",
]
