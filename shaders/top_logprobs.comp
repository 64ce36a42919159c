#version 460
// For each row of logits, ids and their log-probabilities: the chosen one, then the likeliest.
#include "common.glsl"
#include "logits.glsl"

layout(constant_id = 4) const uint COUNT = 0;

layout(binding = 1) readonly buffer Chosen { int chosen[]; };
layout(binding = 2) writeonly buffer Result { vec2 result[]; };

void main() {
    float top = LOWEST, total = 0.0;
    EACH_LOGIT(top = max(top, value);)
    top = workgroup_max(top);
    EACH_LOGIT(total += exp(max(value - top, -100.0));)
    const float log_total = log(workgroup_sum(total));

    const uint first = gl_WorkGroupID.x * (1 + COUNT);
    const uint token = clamp(chosen[gl_WorkGroupID.x], 0, int(VOCABULARY) - 1);
    if (THREAD == 0) result[first] = vec2(token, logit(token) - top - log_total);
    float previous = top;
    uint next_id = 0;  // Among logits that equal the previous one, lower ids have been listed.
    for (uint rank = 1; rank <= COUNT; rank++) {
        float best = LOWEST;
        uint winner = 0;
        EACH_LOGIT(
            const bool is_left = value < previous || value == previous && id >= next_id;
            if (is_left && value > best) { best = value; winner = id; }
        )
        previous = workgroup_max(best);
        next_id = best_id(best, winner) + 1;
        if (THREAD == 0) result[first + rank] = vec2(next_id - 1, previous - top - log_total);
    }
}
