"""Saved values that wait in a root frame, and the restores that watch what becomes of them."""

import abc

from jaxvars._core.frames.frame import Loader, RootFrame
from jaxvars._core.specs.spec import Spec


class Watcher(abc.ABC):
    """A restore that can tell only later whether it fits the program."""

    @abc.abstractmethod
    def _before_creating(self, spec: Spec) -> None:
        """Raise if this variable must not be created."""

    @abc.abstractmethod
    def _after_init(self) -> None:
        """Raise if the restore came to nothing."""


class _Watched(dict[str, Loader]):
    watchers: tuple[Watcher, ...] = ()


def watch(root: RootFrame, watcher: Watcher) -> None:
    """Tell `watcher` of new variables for as long as `root` keeps its saved values."""
    if not isinstance(root.saved, _Watched):
        root.saved = _Watched(root.saved)
    if watcher not in root.saved.watchers:
        root.saved.watchers += (watcher,)


def watchers_of(root: RootFrame) -> tuple[Watcher, ...]:
    return root.saved.watchers if isinstance(root.saved, _Watched) else ()
