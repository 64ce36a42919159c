// A workgroup's passes over its row of logits.
#include "reduce.glsl"

layout(constant_id = 3) const uint VOCABULARY = 1;
layout(binding = 0) readonly buffer Logits { float logits[]; };

const uint UNROLL = 16;

float logit(uint id) { return logits[gl_WorkGroupID.x * VOCABULARY + id]; }

float not_nan(float value) { return isnan(value) ? INFINITY : value; }

// Runs `body` with each `id` of this thread and its `value`. NaN counts as infinity, and ids past the end as LOWEST.
#define EACH_LOGIT(body) EACH_LOGIT_OF(0, VOCABULARY, body)
#define EACH_LOGIT_OF(first, count, body) \
    for (uint base = (first) + THREAD; base < (first) + (count); base += THREADS * UNROLL) { \
        float batch[UNROLL]; \
        UNROLLED(u, UNROLL) batch[u] = logit(min(base + u * THREADS, VOCABULARY - 1)); \
        UNROLLED(u, UNROLL) { \
            const uint id = base + u * THREADS; \
            const float value = id >= VOCABULARY ? LOWEST : not_nan(batch[u]); \
            body \
        } \
    }

// The lowest id among the threads with the best score. Ids below 2^24 are exact as floats.
uint best_id(float score, uint id) {
    const float top = workgroup_max(score);
    return min(uint(-workgroup_max(score == top ? -float(id) : -float(VOCABULARY))), VOCABULARY - 1);
}
