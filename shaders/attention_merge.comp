#version 460
// Combines the splits of attention.comp. Each holds a head's weighted sum of values, then its
// largest score and its sum of weights. A team of threads shares the splits of each quad.
#include "common.glsl"

layout(constant_id = 3) const uint HEAD_DIM = 64;
layout(constant_id = 4) const uint QUERY_HEADS = 1;
layout(constant_id = 5) const uint SPLITS = 2;
layout(constant_id = 6) const uint TEAM = 1;  // Divides SPLITS.

struct Query { uint token; uint keys; uint pages; uint unused; };

layout(binding = 0) readonly buffer Work { Query work[]; };
layout(binding = 1) readonly buffer Partials { vec4 partials[]; };
layout(binding = 2) writeonly buffer Result { vec4 result[]; };

const uint QUADS = HEAD_DIM / 4, SPLITS_EACH = SPLITS / TEAM;

void main() {
    const Query query = work[gl_WorkGroupID.y];
    const uint wanted = (gl_WorkGroupID.x * THREADS + THREAD) / TEAM;
    const uint item = min(wanted, QUERY_HEADS * QUADS - 1), head = item / QUADS;
    vec4 sums[SPLITS_EACH];
    vec2 softmax[SPLITS_EACH];
    float top = LOWEST;
    UNROLLED(i, SPLITS_EACH) {
        const uint split = i * TEAM + THREAD % TEAM;
        const uint at = ((gl_WorkGroupID.y * QUERY_HEADS + head) * SPLITS + split) * (QUADS + 1);
        sums[i] = partials[at + item % QUADS];
        softmax[i] = partials[at + QUADS].xy;
        top = max(top, softmax[i].x);
    }
    top = team_max(top, TEAM);
    vec4 sum = vec4(0);
    float total = 0.0;
    UNROLLED(i, SPLITS_EACH) {
        const float fade = exp2(softmax[i].x - top);
        sum += fade * sums[i];
        total += fade * softmax[i].y;
    }
    UNROLLED(i, 4) sum[i] = team_sum(sum[i], TEAM);
    total = team_sum(total, TEAM);
    if (query.keys != 0 && wanted == item && THREAD % TEAM == 0) {
        result[query.token * QUERY_HEADS * QUADS + item] = sum / total;
    }
}
