#version 460
// Draws one token for each row of logits, exactly, as worker/host/sampling.py defines it: the
// allowed token with the highest score after Gumbel noise.
#include "common.glsl"
#include "draws.glsl"

layout(constant_id = 4) const uint LISTED = 2;  // Ids in each row's shortlist. With all, there is none.

layout(binding = 2) writeonly buffer Result { uint result[]; };
// Where a later step's embed finds the token, before the host has seen it.
layout(binding = 3) writeonly buffer Feed { uint feed[]; };
layout(binding = 4) readonly buffer Shortlist { uint shortlist[]; };

const uint NO_FEED = 0xFFFFFFFFu, NO_TOKEN = 0xFFFFFFFFu;

#define EACH_LISTED(body) \
    for (uint at = THREAD; at < LISTED; at += THREADS) { \
        const uint id = LISTED == VOCABULARY ? at : shortlist[gl_WorkGroupID.x * LISTED + at]; \
        const float value = not_nan(logit(id)); \
        body \
    }

// Floats in the order of their bits, and back.
uint ordered(float value) {
    const uint bits = floatBitsToUint(value);
    return bits >> 31 == 1 ? ~bits : bits | 0x80000000u;
}
float unordered(uint bits) { return uintBitsToFloat(bits >> 31 == 1 ? bits & 0x7FFFFFFFu : ~bits); }

float kth_largest(uint k) {
    uint found = 0;
    for (uint bit = 0x80000000u; bit != 0; bit >>= 1) {
        float count = 0.0;
        EACH_LOGIT(count += float(ordered(value) >= (found | bit));)
        if (workgroup_sum(count) >= float(k)) found |= bit;
    }
    return unordered(found);
}

// Only logits from `kept` up have any mass.
bool is_in_nucleus(Row row, float won, float kept, float top) {
    float total = 0.0, above = 0.0;
    EACH_LOGIT(
        const float weight = value >= kept ? exp((value - top) * (1.0 / row.temperature)) : 0.0;
        total += weight;
        above += value > won ? weight : 0.0;
    )
    total = workgroup_sum(total);
    return workgroup_sum(above) < row.top_p * total;
}

// A winner that a filter refuses rules out everything as unlikely as itself, and the draw repeats
// with the same noise. That ends at the winner among those that pass, without sorting.
uint draw(Row row, uint greedy) {
    const float top = logit(greedy);
    const float kept = row.top_k > 0 && row.top_k < VOCABULARY ? kth_largest(row.top_k) : LOWEST;
    const float likely = row.min_p > 0.0 ? max(kept, top + row.temperature * log(row.min_p)) : kept;
    uint winner;
    FIND_BEST(winner, EACH_LISTED, score(row, id, value, top))
    float refused = LOWEST;
    for (float won = logit(winner); won > refused; won = logit(winner)) {
        if (won >= top || won >= likely && (row.top_p >= 1.0 || is_in_nucleus(row, won, kept, top))) return winner;
        refused = won;
        FIND_BEST(winner, EACH_LOGIT, value >= likely && value > refused ? score(row, id, value, top) : LOWEST)
    }
    return greedy;
}

void main() {
    const Row row = rows[gl_WorkGroupID.x];
    uint token;
    FIND_BEST(token, EACH_LISTED, value)
    const float top = logit(token);
    const bool is_finite = top > LOWEST && top < INFINITY;
    if (is_finite && row.temperature > 0.0) token = draw(row, token);
    if (THREAD != 0) return;
    result[gl_WorkGroupID.x] = is_finite ? token : NO_TOKEN;
    if (row.feed != NO_FEED) feed[row.feed] = token;
}
