"""What `jaxvars train` is made of, for use from Python. It is imported on first use."""

from jaxvars._command.runs.trained import evaluate, predict
from jaxvars._command.runs.training import run
from jaxvars._loop.dataset import Dataset
from jaxvars._loop.evaluation import Evaluation, Evaluator
from jaxvars._loop.fitting import fit
from jaxvars._loop.progress import Progress
from jaxvars._loop.summary import SummaryWriter
from jaxvars._support.reported import ConfigError, Diverged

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
