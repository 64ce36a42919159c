"""Chat formats: how each kind of model writes its reasoning and its tool calls."""

from lahar.models.chat import ChatTemplate
from lahar.models.formats.deepseek import DeepSeek, DeepSeekFenced
from lahar.models.formats.format import CallFormat, ChatFormat
from lahar.models.formats.gemma4 import Gemma4
from lahar.models.formats.glm import Glm
from lahar.models.formats.harmony import Harmony
from lahar.models.formats.hermes import Hermes
from lahar.models.formats.llama import Llama
from lahar.models.formats.mistral import Mistral, MistralNamed
from lahar.models.formats.prompted import Prompted
from lahar.models.formats.qwen_coder import QwenCoder
from lahar.models.formats.trial import contradicts

__all__ = ["FORMATS", "CallFormat", "ChatFormat", "call_format_of", "format_of"]

FORMATS: tuple[type[CallFormat], ...] = (
    *(Harmony, Gemma4, DeepSeekFenced, DeepSeek),
    *(MistralNamed, Mistral, Glm, QwenCoder, Hermes, Llama),
)
"""A format comes before any whose signs are a part of its own."""


def format_of(template: str) -> ChatFormat:
    """The format that a chat template teaches its model."""
    taught = (kind for kind in FORMATS if kind.is_taught_by(template))
    return next(taught, ChatFormat)(template)


def call_format_of(template: ChatTemplate) -> CallFormat:
    """For a conversation with tools. It runs the template, which may take long."""
    format = format_of(template.for_tools.source)
    if isinstance(format, CallFormat) and not contradicts(template, format):
        return format
    return Prompted(template.source)
