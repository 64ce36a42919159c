#version 460
// Takes queries, keys and values side by side, adds their biases, norms each head of the first
// two, and applies the QKV epilogue. LANES threads share a head.
#include "common.glsl"
#include "epilogue.glsl"

layout(constant_id = 13) const bool BIASED = false;
layout(constant_id = 14) const bool NORM = false;

layout(binding = 0) readonly buffer Stacked { float stacked[]; };
layout(binding = 1) readonly buffer Gain0 { float gain0[]; };
layout(binding = 2) readonly buffer Gain1 { float gain1[]; };
layout(binding = 8) readonly buffer Bias0 { float bias0[]; };
layout(binding = 9) readonly buffer Bias1 { float bias1[]; };
layout(binding = 10) readonly buffer Bias2 { float bias2[]; };

const uint HEAD_PAIRS = HEAD_DIM / 2, PAIRS_EACH = CEIL_DIV(HEAD_PAIRS, LANES);

float bias_of(uint part, uint row) { return part == 0 ? bias0[row] : part == 1 ? bias1[row] : bias2[row]; }
float gain_of(uint part, uint row) { return part == 0 ? gain0[row % HEAD_DIM] : gain1[row % HEAD_DIM]; }

void main() {
    const uint WIDTH = ROWS0 + ROWS1 + ROWS2;
    const uint start = (gl_WorkGroupID.x * THREADS + THREAD) / LANES * HEAD_DIM;
    const uint part = uint(start >= part_at(1)) + uint(start >= part_at(2));
    Tail tails[PAIRS_EACH];
    vec2 pairs[PAIRS_EACH];
    float square = 0.0;
    UNROLLED(i, PAIRS_EACH) {
        const uint within = i * LANES + THREAD % LANES, pair = (start - part_at(part)) / 2 + within;
        const uvec2 rows = pair_rows(part, pair), at = min(long_y(), token_count - 1) * WIDTH + part_at(part) + rows;
        tails[i] = fetch_tail(part, pair, within < HEAD_PAIRS ? long_y() : token_count);
        pairs[i] = vec2(stacked[at.x], stacked[at.y]);
        if (BIASED) pairs[i] += vec2(bias_of(part, rows.x), bias_of(part, rows.y));
        if (within < HEAD_PAIRS) square += dot(pairs[i], pairs[i]);
        if (NORM && part < 2) pairs[i] *= vec2(gain_of(part, rows.x), gain_of(part, rows.y));
    }
    const float norm = NORM ? inversesqrt(team_sum(square, LANES) / HEAD_DIM + eps) : 1.0;
    UNROLLED(i, PAIRS_EACH) finish(part, tails[i], part < 2 ? pairs[i] * norm : pairs[i]);
}
