#version 460
// Shares out most of a draw among workgroups. For each span of a row of logits, it lists the
// likeliest token and the one with the best score, for `sample` to choose from.
#include "common.glsl"
#include "draws.glsl"

layout(constant_id = 4) const uint SPAN = 1024;  // A multiple of THREADS * UNROLL.

layout(binding = 2) writeonly buffer Shortlist { uvec2 shortlist[]; };

#define EACH_IN_SPAN(body) EACH_LOGIT_OF(gl_WorkGroupID.y * SPAN, SPAN, body)

void main() {
    const Row row = rows[gl_WorkGroupID.x];
    uvec2 ids;
    FIND_BEST(ids.x, EACH_IN_SPAN, value)
    const float top = logit(ids.x);
    ids.y = ids.x;
    if (row.temperature > 0.0) FIND_BEST(ids.y, EACH_IN_SPAN, score(row, id, value, top))
    if (THREAD == 0) shortlist[gl_WorkGroupID.x * gl_NumWorkGroups.y + gl_WorkGroupID.y] = ids;
}
