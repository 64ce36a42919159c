// The frame of a matrix-vector kernel. A team of threads shares PAIRS pairs of rows and TOKENS
// tokens, ROUNDS times over. The including file defines `multiply`.
#include "matrices.glsl"
#include "epilogue.glsl"

layout(constant_id = 13) const uint TEAM = 1;  // At least PAIRS * TOKENS, at most LANES.
layout(constant_id = 14) const uint PAIRS = 1;
layout(constant_id = 15) const uint TOKENS = 1;
layout(constant_id = 16) const uint ROUNDS = 1;
layout(constant_id = 17) const uint UNROLL = 1;
// Whether to apply an RMS norm, and `gain`, to x first.
layout(constant_id = 18) const bool NORM = false;

layout(binding = 8) readonly buffer X { vec4 x[]; };
layout(binding = 9) readonly buffer Gain { vec4 gain[]; };

const uint PAIRS_PER_ROUND = THREADS / TEAM * PAIRS;
#define MEMBER (THREAD % TEAM)

vec2 sums[PAIRS][TOKENS];

uint token_at(uint t) { return min(long_y() * TOKENS + t, token_count - 1); }

// Each member finishes one of its team's pairs for one token.
Tail begin_round(uint part, uint first_pair) {
    UNROLLED(p, PAIRS) UNROLLED(t, TOKENS) sums[p][t] = vec2(0);
    const uint token = MEMBER < PAIRS * TOKENS ? long_y() * TOKENS + MEMBER / PAIRS : token_count;
    return fetch_tail(part, first_pair + MEMBER % PAIRS, token);
}

void end_round(uint part, Tail tail, float factor) {
    vec2 mine = vec2(0);
    UNROLLED(p, PAIRS) UNROLLED(t, TOKENS) {
        const vec2 total = vec2(team_sum(sums[p][t].x, TEAM), team_sum(sums[p][t].y, TEAM));
        if (MEMBER == t * PAIRS + p) mine = total;
    }
    finish(part, tail, mine * factor);
}

float inverse_rms(float sum_of_squares) { return inversesqrt(sum_of_squares / COLUMNS + eps); }

void multiply(const uint part, uint first_pair);

void main() {
    const uint per_group = PAIRS_PER_ROUND * ROUNDS;
    const uint groups0 = CEIL_DIV(pairs_of(0), per_group), groups1 = CEIL_DIV(pairs_of(1), per_group);
    const uint group = gl_WorkGroupID.x, mine = THREAD / TEAM * PAIRS;
    if (EPILOGUE != QKV || group < groups0) multiply(0, group * per_group + mine);
    else if (group < groups0 + groups1) multiply(1, (group - groups0) * per_group + mine);
    else multiply(2, (group - groups0 - groups1) * per_group + mine);
}
