"""Checkpoints as graphs, and the tokenizers that go with them."""

from lahar.scheduler.models.model import Model
from lahar.scheduler.models.tokenizer import TextStream, Tokenizer

__all__ = ["Model", "TextStream", "Tokenizer"]
