"""Conversations and texts, from a file to batches of tokens."""

from jaxvars._command.data.chats.batches import Batch, Batches
from jaxvars._command.data.chats.examples import Examples
from jaxvars._command.data.chats.records import questions

__all__ = ["Batch", "Batches", "Examples", "questions"]
