#version 460
// Sums the partial products of a tiled matmul, and applies the epilogue.
#include "common.glsl"
#include "epilogue.glsl"

layout(constant_id = 13) const uint SPLITS = 1;
layout(constant_id = 14) const uint PAIRS_EACH = 1;
layout(constant_id = 15) const bool SCALED = false;  // Whether to undo round_f16's scaling.

layout(binding = 0) readonly buffer Partials { float partials[]; };
layout(binding = 1) readonly buffer Factors { float factors[]; };

void main() {
    const uint token = min(long_y(), token_count - 1);
    if (SORTED && sorted[token].live == 0) return;
    Tail tails[PAIRS_EACH];
    vec2 sums[PAIRS_EACH];
    uint parts[PAIRS_EACH];
    UNROLLED(i, PAIRS_EACH) {
        uint pair = (gl_WorkGroupID.x * PAIRS_EACH + i) * THREADS + THREAD, part = 0;
        UNROLLED(before, PARTS - 1) if (part == before && pair >= pairs_of(before)) {
            pair -= pairs_of(before);
            part++;
        }
        const uvec2 rows = pair_rows(part, pair) + uvec2(part_at(part), part_at(partner_of(part)));
        parts[i] = part;
        tails[i] = fetch_tail(part, pair, long_y());
        sums[i] = vec2(0);
        UNROLLED(split, SPLITS) {
            const uint at = (split * padded_tokens + token) * (ROWS0 + ROWS1 + ROWS2);
            sums[i] += vec2(partials[at + rows.x], partials[at + rows.y]);
        }
    }
    UNROLLED(i, PAIRS_EACH) finish(parts[i], tails[i], SCALED ? sums[i] * factors[token] : sums[i]);
}
