"""Optimizers, whose slots and counters are ordinary named variables."""

from jaxvars.optim import schedules
from jaxvars.optim._averaging import ElasticAveraging, ModelAveraging
from jaxvars.optim._games import Consensus, GigaWolf, SymplecticAdjustment
from jaxvars.optim._loss_scale import DynamicLossScale
from jaxvars.optim._named import SGD, Adagrad, Adam, AdamW, Nadam, RMSProp
from jaxvars.optim._optimizer import Optimizer
from jaxvars.optim._shampoo import Shampoo

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Consensus",
    "DynamicLossScale",
    "ElasticAveraging",
    "GigaWolf",
    "ModelAveraging",
    "Nadam",
    "Optimizer",
    "RMSProp",
    "Shampoo",
    "SymplecticAdjustment",
    "schedules",
]
