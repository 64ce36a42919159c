"""Checkpoints as graphs, and the tokenizers that go with them."""

from lahar.models.model import Model
from lahar.models.tokenizer import TextStream, Tokenizer

__all__ = ["Model", "TextStream", "Tokenizer"]
