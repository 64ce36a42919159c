#version 460
// Applies biases, penalties and masks to rows of logits, as worker/host/sampling.py defines them.
// A workgroup owns SPAN tokens of one row, and picks theirs out of that row's lists.
#include "common.glsl"
#include "atomics.glsl"

layout(constant_id = 3) const uint VOCABULARY = 1;
layout(constant_id = 4) const uint SPAN = 1024;

layout(binding = 0) readonly buffer Logits { float logits[]; };
// A record for each row, then the lists. worker/kernels/steering.py writes it.
layout(binding = 1) readonly buffer Table { uint table[]; };
layout(binding = 2) readonly buffer Masks { uint masks[]; };
layout(binding = 3) readonly buffer Feed { uint feed[]; };
layout(binding = 4) writeonly buffer Result { float result[]; };

// The words of a record. A list has two: where it starts, and how many entries it has.
const uint BIASES = 0, REPEATED = 2, GENERATED = 4, FORCED = 6, IS_MASKED = 7;
const uint REPETITION = 8, PRESENCE = 9, FREQUENCY = 10, RECORD = 11;
const uint NOT_FORCED = 0xFFFFFFFFu;

shared float biases[SPAN];
// Twice the times that a token was generated, plus one if it is repeated.
shared uint seen[SPAN];

uint field(uint word) { return table[gl_WorkGroupID.y * RECORD + word]; }
float amount(uint word) { return uintBitsToFloat(field(word)); }

// Runs `body` for each entry whose token is in the span, at `place`. The entry starts at `at`.
#define EACH_ENTRY(list, words, body) \
    for (uint i = THREAD, count = field(list + 1); i < count; i += THREADS) { \
        const uint at = field(list) + words * i, name = table[at]; \
        const uint place = (int(name) < 0 ? feed[~name] : name) - gl_WorkGroupID.x * SPAN; \
        if (place < SPAN) { body } \
    }

float steered(float value, uint id, uint place) {
    if (isnan(value) || value == INFINITY) return INFINITY;
    if (field(FORCED) != NOT_FORCED) return id == field(FORCED) ? 0.0 : LOWEST;
    const uint word = gl_WorkGroupID.y * CEIL_DIV(VOCABULARY, 32) + id / 32;
    if (field(IS_MASKED) == 1 && (masks[word] >> id % 32 & 1) == 0) return LOWEST;
    value += biases[place];
    if ((seen[place] & 1) == 1) value = value > 0.0 ? value / amount(REPETITION) : value * amount(REPETITION);
    const uint times = seen[place] >> 1;
    return times > 0 ? value - amount(PRESENCE) - float(times) * amount(FREQUENCY) : value;
}

void main() {
    for (uint place = THREAD; place < SPAN; place += THREADS) {
        biases[place] = 0.0;
        seen[place] = 0;
    }
    barrier();
    EACH_ENTRY(BIASES, 2, biases[place] = uintBitsToFloat(table[at + 1]);)
    EACH_ENTRY(REPEATED, 1, atomicOr(seen[place], 1u, IN_WORKGROUP);)
    EACH_ENTRY(GENERATED, 2, atomicAdd(seen[place], 2 * table[at + 1], IN_WORKGROUP);)
    barrier();
    for (uint place = THREAD; place < SPAN; place += THREADS) {
        const uint id = gl_WorkGroupID.x * SPAN + place, at = gl_WorkGroupID.y * VOCABULARY + id;
        if (id < VOCABULARY) result[at] = steered(logits[at], id, place);
    }
}
