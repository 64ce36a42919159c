#version 460
// Copies rows of logits, masking some and changing others. `table` starts with four words a row:
// where its mask is (0 for none), where its pairs of an id and a change are, and how many.
#include "common.glsl"
#include "logits.glsl"

layout(binding = 1) readonly buffer Table { uint table[]; };
layout(binding = 2) coherent writeonly buffer Result { float result[]; };

void store(uint mask_at, uint id, float value) {
    const bool allowed = mask_at == 0 || (table[mask_at + id / 32] >> id % 32 & 1) == 1;
    result[gl_WorkGroupID.x * VOCABULARY + id] = allowed || value == INFINITY ? value : LOWEST;
}

void main() {
    const uint record = 4 * gl_WorkGroupID.x, mask_at = table[record];
    EACH_LOGIT(if (id < VOCABULARY) store(mask_at, id, value);)
    groupMemoryBarrier();
    barrier();
    for (uint i = THREAD; i < table[record + 2]; i += THREADS) {
        const uint at = table[record + 1] + 2 * i, id = min(table[at], VOCABULARY - 1);
        store(mask_at, id, logit(id) + uintBitsToFloat(table[at + 1]));
    }
}
