// The frame of a matrix-vector kernel. A team of threads shares PAIRS pairs of rows and TOKENS
// tokens, ROUNDS times over. The including file defines `multiply`.
//
// With stacks of experts, the kernel's tokens are routes if SORTED or SPREAD. If GATHERS
// they are tokens, and a row is the rows of all a token's experts, joined.
#include "matrices.glsl"
#include "epilogue.glsl"
#define LOGITS_BINDING 13
#define PICKED_BINDING 14
#include "topk.glsl"

layout(constant_id = 13) const uint TEAM = 1;  // It may span subgroups.
layout(constant_id = 14) const uint PAIRS = 1;
layout(constant_id = 15) const uint TOKENS = 1;
layout(constant_id = 16) const uint ROUNDS = 1;
layout(constant_id = 17) const uint UNROLL = 1;
// Whether to apply an RMS norm, and `gain`, to x first.
layout(constant_id = 18) const bool NORM = false;
// Whether the rows of x are the step's tokens, so that padding can be skipped.
layout(constant_id = 20) const bool PER_TOKEN = false;
layout(constant_id = 21) const bool SPREAD = false;
layout(constant_id = 22) const bool GATHERS = false;
// Whether to find the routes from `logits`, and write them for later kernels.
layout(constant_id = 23) const bool PICKS = false;

layout(binding = 8) readonly buffer X { vec4 x[]; };
layout(binding = 9) readonly buffer Gain { vec4 gain[]; };
layout(binding = 12) readonly buffer Routes { vec2 routes[]; };

const uint PAIRS_PER_ROUND = THREADS / TEAM * PAIRS;
#define MEMBER (THREAD % TEAM)

vec2 sums[PAIRS][TOKENS];

uint token_at(uint t) { return min(long_y() * TOKENS + t, token_count - 1); }

uint x_rows[TOKENS];

// The route of the i-th unit of a row, when each expert has `each` of them.
vec2 route_of(uint i, uint each) { return routes[token_at(0) * ROUTES + i / each]; }
#define WEIGHTED(value, i, each) (GATHERS ? (value) * route_of(i, each).y : (value))

// Where that unit is: the two rows of a pair, and its index within them.
uvec3 locate(uint part, uint pair, uint i, uint each) {
    const uint first = (GATHERS ? expert_of(route_of(i, each)) : expert) * ROWS0;
    return uvec3(pair_rows(part, pair) + first, GATHERS ? i % each : i);
}

// The members share out the finishing of their team's pairs, for each token.
const uint TAILS = CEIL_DIV(PAIRS * TOKENS, TEAM);
Tail tails[TAILS];
float norms[TOKENS];

void begin_round(uint part, uint first_pair) {
    UNROLLED(p, PAIRS) UNROLLED(t, TOKENS) sums[p][t] = vec2(0);
    UNROLLED(i, TAILS) {
        const uint item = i * TEAM + MEMBER;
        const uint token = item < PAIRS * TOKENS ? long_y() * TOKENS + item / PAIRS : token_count;
        tails[i] = fetch_tail(part, first_pair + item % PAIRS, token);
        if (!(GATHERS && BIASED)) continue;
        tails[i].bias = vec2(0);
        UNROLLED(r, ROUTES) tails[i].bias += route_of(r, 1).y * fetch_bias(expert_of(route_of(r, 1)), first_pair + item % PAIRS);
    }
}

const uint BANDS = CEIL_DIV(TEAM, LANES);
shared vec2 band_sums[BANDS > 1 ? THREADS / LANES : 1];

// Every thread of the workgroup must call this.
vec2 whole_team_sum(vec2 value) {
    const uint lanes = BANDS > 1 ? LANES : TEAM;
    value = vec2(team_sum(value.x, lanes), team_sum(value.y, lanes));
    if (BANDS == 1) return value;
    barrier();
    if (THREAD % LANES == 0) band_sums[THREAD / LANES] = value;
    barrier();
    value = vec2(0);
    UNROLLED(band, BANDS) value += band_sums[THREAD / TEAM * BANDS + band];
    return value;
}

void end_round(uint part) {
    vec2 mine[TAILS];
    UNROLLED(i, TAILS) mine[i] = vec2(0);
    UNROLLED(p, PAIRS) UNROLLED(t, TOKENS) {
        const vec2 total = whole_team_sum(sums[p][t]);
        const uint item = t * PAIRS + p;
        if (MEMBER == item % TEAM) mine[item / TEAM] = NORM ? total * norms[t] : total;
    }
    UNROLLED(i, TAILS) finish(part, tails[i], mine[i]);
}

float inverse_rms(float sum_of_squares) { return inversesqrt(sum_of_squares / COLUMNS + eps); }

void multiply(const uint part, uint first_pair);

void main() {
    const uint first = token_at(0), token = SPREAD ? first / ROUTES : first;
    if (PER_TOKEN && tokens[token].live == 0) return;
    if (PICKS) rank_experts(token);
    expert = SORTED ? sorted[first].expert : PICKS ? ranked[first % ROUTES] : SPREAD ? expert_of(routes[first]) : 0;
    UNROLLED(t, TOKENS) x_rows[t] = SORTED ? sorted[token_at(t)].x_row : SPREAD ? token : token_at(t);
    const uint per_group = PAIRS_PER_ROUND * ROUNDS;
    const uint groups0 = CEIL_DIV(pairs_of(0), per_group), groups1 = CEIL_DIV(pairs_of(1), per_group);
    const uint group = gl_WorkGroupID.x, mine = THREAD / TEAM * PAIRS;
    if (PARTS == 1 || group < groups0) multiply(0, group * per_group + mine);
    else if (PARTS == 2 || group < groups0 + groups1) multiply(1, (group - groups0) * per_group + mine);
    else multiply(2, (group - groups0 - groups1) * per_group + mine);
    if (PICKS && group == 0 && THREAD == 0) write_route(token, first % ROUTES);
}
