"""What `jaxvars train` is made of, for use from Python. It is imported on first use."""

from jaxvars._train.loop.dataset import Dataset
from jaxvars._train.loop.evaluation import Evaluation, Evaluator
from jaxvars._train.loop.fitting import fit
from jaxvars._train.loop.progress import Progress
from jaxvars._train.loop.summary import SummaryWriter
from jaxvars._train.runs.trained import evaluate, predict
from jaxvars._train.runs.training import run
from jaxvars._train.support.errors import ConfigError, Diverged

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
