#version 460
// Draws one token for each row of logits, exactly, as worker/host/sampling.py defines it: the
// allowed token with the highest score after Gumbel noise.
#include "common.glsl"
#include "logits.glsl"

struct Row {
    uint token; uint feed; uint key0; uint key1;
    float temperature; float top_p; float min_p; uint top_k;
};

layout(binding = 1) readonly buffer Rows { Row rows[]; };
layout(binding = 2) writeonly buffer Result { uint result[]; };
// Where a later step's embed finds the token, before the host has seen it.
layout(binding = 3) writeonly buffer Feed { uint feed[]; };

const uint NO_FEED = 0xFFFFFFFFu, NO_TOKEN = 0xFFFFFFFFu;

uint scramble(uint h) {
    h = (h ^ h >> 16) * 0x7FEB352Du;
    h = (h ^ h >> 15) * 0x846CA68Bu;
    return h ^ h >> 16;
}

float gumbel(Row row, uint id) {
    const float v = (float(scramble(scramble(id ^ row.key0) + row.key1) >> 1) + 0.5) * exp2(-31.0);
    // Winners have a tiny v, where a GPU's log(1 - v) has no correct digits.
    const float series = v * (1.0 + v * (1.0 / 2 + v * (1.0 / 3 + v / 4)));
    return -log(v < 1.0 / 32 ? series : -log(max(1.0 - v, 1e-9)));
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

// A winner outside the nucleus rules out everything as unlikely as itself, and the draw repeats
// with the same noise. That ends at the nucleus's own winner, without sorting.
uint draw(Row row, uint greedy) {
    const float top = logit(greedy), sharpness = 1.0 / row.temperature;
    const float kept = row.top_k > 0 && row.top_k < VOCABULARY ? kth_largest(row.top_k) : LOWEST;
    const float likely = row.min_p > 0.0 ? max(kept, top + row.temperature * log(row.min_p)) : kept;
    float refused = LOWEST;
    while (refused < top) {
        float best = LOWEST;
        uint winner = greedy;
        EACH_LOGIT(
            const float score = (value - top) * sharpness + gumbel(row, id);
            if (value >= likely && value > refused && score > best) { best = score; winner = id; }
        )
        winner = best_id(best, winner);
        const float won = logit(winner);
        if (row.top_p >= 1.0 || !(won > refused && won < top)) return winner;
        float total = 0.0, above = 0.0;
        EACH_LOGIT(
            const float weight = value >= kept ? exp((value - top) * sharpness) : 0.0;
            total += weight;
            above += value > won ? weight : 0.0;
        )
        total = workgroup_sum(total);
        if (workgroup_sum(above) < row.top_p * total) return winner;
        refused = won;
    }
    return greedy;
}

void main() {
    const Row row = rows[gl_WorkGroupID.x];
    float best = LOWEST;
    uint token = 0;
    EACH_LOGIT(if (value > best) { best = value; token = id; })
    token = best_id(best, token);
    const float top = logit(token);
    const bool is_finite = top > LOWEST && top < INFINITY;
    if (is_finite && row.temperature > 0.0) token = draw(row, token);
    if (THREAD != 0) return;
    result[gl_WorkGroupID.x] = is_finite ? token : NO_TOKEN;
    if (row.feed != NO_FEED) feed[row.feed] = token;
}
