"""What `jaxvars train` is made of, for use from Python. It is imported on first use."""

from jaxvars._train.dataset import Dataset
from jaxvars._train.evaluation import Evaluator
from jaxvars._train.loop import Diverged, Evaluation, Progress, fit
from jaxvars._train.runs import run
from jaxvars._train.schema import ConfigError
from jaxvars._train.summary import SummaryWriter
from jaxvars._train.trained import evaluate, predict

__all__ = [
    "ConfigError",
    "Dataset",
    "Diverged",
    "Evaluation",
    "Evaluator",
    "Progress",
    "SummaryWriter",
    "evaluate",
    "fit",
    "predict",
    "run",
]
