"""Graphs that fuse into one projection."""

import numpy as np

from support.gpu import (
    F16,
    RandomGraph,
    assert_close,
    compare_variants,
    groups_of,
    run_of,
    run_steps,
)

HEAD_DIM = 16


def projection(epilogue, types, rows, columns, tokens, norm=False, style="halves"):
    """A graph that fuses into one projection, and a step whose input rounds to int8 exactly."""
    graph = RandomGraph()
    x = graph.input("x", ("tokens", columns))
    inputs = {"x": graph.int8_exact(tokens, columns + -columns % 32)[:, :columns]}
    if norm:
        x = graph.apply("rms_norm_mul", x, graph.gain("gain", columns), eps=0.1)
        inputs["x"] = inputs["x"] / np.frombuffer(graph.inline_weights["gain"], np.float32)

    def product(part, rows):
        matrix = graph.matrix(f"w{part}", types[part % len(types)], rows, columns)
        return graph.apply("matmul", x, matrix)

    if epilogue == "plain":
        y = product(0, rows)
    elif epilogue == "residual":
        y = graph.apply("add", graph.input("residual", ("tokens", rows)), product(0, rows))
        inputs["residual"] = graph.normal(tokens, rows)
    elif epilogue == "gated":
        up, gate = product(0, rows), product(1, rows)
        y = graph.apply("swiglu", gate, up)
    else:
        q, k, v = product(0, 9 * HEAD_DIM), product(1, 3 * HEAD_DIM), product(2, 3 * HEAD_DIM)
        if epilogue == "stacked":
            q, k, v = (graph.apply("add", p, graph.gain(f"{p.name}.b", p.width)) for p in (q, k, v))
            gains = [graph.gain(name, HEAD_DIM) for name in ("q.gain", "k.gain")]
            q, k = (graph.apply("rms_norm_mul", *pair) for pair in zip((q, k), gains, strict=True))
        frequencies = graph.frequencies("frequencies", HEAD_DIM)
        q, k = (graph.apply("rope", part, frequencies, style=style) for part in (q, k))
        keys = graph.apply("kv_cache_write", k, graph.state("keys", k.width))
        values = graph.apply("kv_cache_write", v, graph.state("values", v.width))
        # Queries of its own keep attention's softmax flat, so that it shows every key and value.
        probe = graph.input("probe", ("tokens", k.width))
        inputs["probe"] = graph.normal(tokens, k.width) / 2
        graph.output(graph.apply("flash_attn", probe, keys, values, head_dim=HEAD_DIM))
        y = q
    graph.output(y)
    return graph, [([run_of(tokens, pages=(5, 2, 9, 1, 7, *range(10, 16)))], inputs)]


def check_variants(gpu, epilogue, types, rows, columns, tokens, tolerance, **options):
    graph, steps = projection(epilogue, types, rows, columns, tokens, **options)
    attends = epilogue in ("qkv", "stacked")
    (job,) = compare_variants(gpu, graph, steps, F16 if attends else tolerance)
    assert len(groups_of(graph, job)) == 1 + attends + (epilogue == "stacked")


def check_against_gguf(gpu, type, rows, columns, tokens, tolerance):
    graph, steps = projection("plain", [type], rows, columns, tokens)
    (job,) = run_steps(gpu, graph, steps)
    expected = steps[0][1]["x"].astype(np.float64) @ graph.values_of(graph.buffers["w0"]).T
    assert_close(job.values["matmul_0"], expected.astype(np.float32), tolerance)
    return job
