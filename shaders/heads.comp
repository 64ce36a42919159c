#version 460
// What lies between a projection and attention, for up to three parts such as queries, keys and
// values. Each may get a bias, a norm on each head and RoPE, and may then go to a cache.
#include "common.glsl"
#include "rotary.glsl"

// A part's steps are a set of these.
const uint BIAS = 1, NORM = 2, ROPE = 4, CACHE = 8;
layout(constant_id = 10) const uint WIDTH0 = 2;
layout(constant_id = 11) const uint WIDTH1 = 0;
layout(constant_id = 12) const uint WIDTH2 = 0;
layout(constant_id = 13) const uint STEPS0 = 0;
layout(constant_id = 14) const uint STEPS1 = 0;
layout(constant_id = 15) const uint STEPS2 = 0;
// The norm covers a head's first NORMED elements, and RoPE turns TURNED pairs from OFFSET on.
layout(constant_id = 16) const uint NORMED = 0;
layout(constant_id = 17) const uint TURNED = 0;
layout(constant_id = 18) const uint OFFSET = 0;

#define PART(n, x_slot, bias_slot, gain_slot, result_slot) \
    layout(binding = x_slot) readonly buffer X##n { float x##n[]; }; \
    layout(binding = bias_slot) readonly buffer Bias##n { float bias##n[]; }; \
    layout(binding = gain_slot) readonly buffer Gain##n { float gain##n[]; }; \
    layout(binding = result_slot) writeonly buffer Result##n { float result##n[]; }; \
    layout(binding = result_slot) writeonly buffer Cache##n { float16_t cache##n[]; };
layout(binding = 0) readonly buffer Tokens { Token tokens[]; };
layout(binding = 1) readonly buffer Frequencies { float frequencies[]; };
PART(0, 2, 3, 4, 5)
PART(1, 6, 7, 8, 9)
PART(2, 10, 11, 12, 13)

layout(push_constant) uniform Push { uint token_count; float eps; float scale; };

#define OF(name, at) (part == 0 ? name##0[at] : part == 1 ? name##1[at] : name##2[at])
#define STORE(name, at, value) { if (part == 0) name##0[at] = value; else if (part == 1) name##1[at] = value; else name##2[at] = value; }

// LANES threads share a span of pairs, which for a norm is a head.
const uint HEAD_PAIRS = HEAD_DIM / 2, SPAN = NORMED > 0 ? HEAD_PAIRS : LANES, PAIRS_EACH = CEIL_DIV(SPAN, LANES);
uint groups_for(uint width) { return CEIL_DIV(CEIL_DIV(width / 2, SPAN), THREADS / LANES); }

void transform(const uint part, const uint width, const uint steps, uint group) {
    const Token token = tokens[long_y()];
    uvec2 columns[PAIRS_EACH];
    vec2 pairs[PAIRS_EACH], gains[PAIRS_EACH];
    float speeds[PAIRS_EACH], square = 0.0;
    bool wanted[PAIRS_EACH], turns[PAIRS_EACH];
    UNROLLED(i, PAIRS_EACH) {
        const uint within = i * LANES + THREAD % LANES, number = (group * THREADS + THREAD) / LANES * SPAN + within;
        const uint pair = min(number, width / 2 - 1), turn = pair % HEAD_PAIRS - OFFSET / 2;
        wanted[i] = within < SPAN && number == pair;
        turns[i] = (steps & ROPE) != 0 && turn < TURNED;
        columns[i] = turns[i] && HALVES ? 2 * pair - turn + uvec2(0, TURNED) : 2 * pair + uvec2(0, 1);
        speeds[i] = (steps & ROPE) != 0 ? frequencies[min(turn, TURNED - 1)] : 0.0;
        UNROLLED(j, 2) {
            const uint column = columns[i][j];
            pairs[i][j] = OF(x, long_y() * width + column) + ((steps & BIAS) != 0 ? OF(bias, column) : 0.0);
            gains[i][j] = (steps & NORM) != 0 ? OF(gain, min(column % HEAD_DIM, NORMED - 1)) : 1.0;
            if (wanted[i] && column % HEAD_DIM < NORMED) square += pairs[i][j] * pairs[i][j];
        }
    }
    const float norm = (steps & NORM) != 0 ? inversesqrt(team_sum(square, LANES) / NORMED + eps) : 1.0;
    UNROLLED(i, PAIRS_EACH) {
        UNROLLED(j, 2) if (columns[i][j] % HEAD_DIM < NORMED) pairs[i][j] *= norm * gains[i][j];
        if (turns[i]) pairs[i] = scale * rotate(pairs[i], token.position, speeds[i]);
        if (wanted[i]) UNROLLED(j, 2) {
            if ((steps & CACHE) == 0) STORE(result, long_y() * width + columns[i][j], pairs[i][j])
            else if (token.live == STORED) STORE(cache, token.slot * width + columns[i][j], float16_t(within_f16(pairs[i][j])))
        }
    }
}

void main() {
    if (long_y() >= token_count) return;
    const uint group = gl_WorkGroupID.x, groups0 = groups_for(WIDTH0), groups1 = groups_for(WIDTH1);
    if (WIDTH1 == 0 || group < groups0) transform(0, WIDTH0, STEPS0, group);
    else if (WIDTH2 == 0 || group < groups0 + groups1) transform(1, WIDTH1, STEPS1, group - groups0);
    else transform(2, WIDTH2, STEPS2, group - groups0 - groups1);
}
