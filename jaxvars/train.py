"""The training loop behind `jaxvars train`, for use from Python. It is imported on first use."""

from jaxvars._train.dataset import Dataset
from jaxvars._train.evaluation import Evaluator
from jaxvars._train.loop import Diverged, Evaluation, Progress, fit

__all__ = ["Dataset", "Diverged", "Evaluation", "Evaluator", "Progress", "fit"]
