"""Reads what a SPIR-V module expects of its caller. It is not a validator."""

from lahar.protocol.graph.spirv.interface import Interface, interface_of
from lahar.protocol.graph.spirv.module import Module, parse, word_of

__all__ = ["Interface", "Module", "interface_of", "parse", "word_of"]
