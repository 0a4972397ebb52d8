"""Whole algorithms and models, written on jaxvars' public API, and for one replica."""

from jaxvars.recipes._kmeans import KMeans
from jaxvars.recipes._language.model import LanguageModel
from jaxvars.recipes._language.tokenizer import Tokenizer
from jaxvars.recipes._mixture import GaussianMixture
from jaxvars.recipes._wals import WALS

__all__ = ["WALS", "GaussianMixture", "KMeans", "LanguageModel", "Tokenizer"]
