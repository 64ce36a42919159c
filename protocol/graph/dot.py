"""An analysed graph in Graphviz's DOT language."""

from collections import defaultdict
from itertools import pairwise

from lahar.protocol.graph.findings import GraphAnalysis, NodeAnalysis
from lahar.protocol.graph.nodes import ExecDomain
from lahar.protocol.graph.text import printable

_CRITICAL = 'color="#c62828", penwidth=2.5'
_FILLS = {
    ExecDomain.GPU_COMPUTE: "#e3f2fd",
    ExecDomain.GPU_TRANSFER: "#e8f5e9",
    ExecDomain.CPU_HOST: "#fff3e0",
}
# Graphviz expands backslash sequences and HTML entities even inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def dot_text(analysis: GraphAnalysis) -> str:
    """One cluster for each layer, a fill for each domain, and the critical path in red."""
    layers: dict[int | None, list[str]] = defaultdict(list)
    for node in analysis.nodes:
        layers[node.layer_index].append(_node(node))
    lines = [
        f"graph [label={_label(analysis.name)}, labelloc=t, fontname=Helvetica, newrank=true];",
        'node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10];',
        *layers.pop(None, []),
    ]
    for layer, nodes in layers.items():
        lines.append(f"subgraph cluster_layer_{layer} {{")
        lines.append(f'  graph [label="layer {layer}", labeljust=l, color=gray];')
        lines += [f"  {node}" for node in nodes]
        lines.append("}")
    critical = set(pairwise(node.id for node in analysis.critical_path))
    for edge in analysis.edges:
        style = f" [{_CRITICAL}]" if (edge.from_id, edge.to_id) in critical else ""
        lines.append(f"n{edge.from_id} -> n{edge.to_id}{style};")
    return "digraph lahar {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _node(node: NodeAnalysis) -> str:
    label = _label(node.name, f"{node.op} on {node.domain}", f"{node.total_bytes:,} bytes")
    style = f", {_CRITICAL}" if node.is_on_critical_path else ""
    return f'n{node.id} [label={label}, fillcolor="{_FILLS[node.domain]}"{style}];'


def _label(*lines: str) -> str:
    return '"' + "\\n".join(printable(line).translate(_ESCAPES) for line in lines) + '"'
