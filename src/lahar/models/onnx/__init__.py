"""From an ONNX file to a graph."""

from lahar.models.onnx.importer import CLAIMED_OPS, import_graph

__all__ = ["CLAIMED_OPS", "import_graph"]
