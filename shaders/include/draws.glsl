// How each row of logits is to be drawn from, and its noise. See worker/host/sampling.py.
#include "logits.glsl"

struct Row {
    uint token; uint feed; uint key0; uint key1;
    float temperature; float top_p; float min_p; uint top_k;
};

layout(binding = 1) readonly buffer Rows { Row rows[]; };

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

// Measuring from the highest logit keeps the noise's digits at a low temperature.
float score(Row row, uint id, float value, float top) {
    return value > LOWEST ? (value - top) * (1.0 / row.temperature) + gumbel(row, id) : LOWEST;
}

// Sets `found` to the lowest id with the best `merit`, among those that `each` passes over.
#define FIND_BEST(found, each, merit) { \
    float best = LOWEST; \
    found = 0; \
    each(const float own = merit; if (own > best) { best = own; found = id; }) \
    found = best_id(best, found); \
}
