#version 460
// The best experts of a row of logits and their weights, one row a workgroup.
#include "common.glsl"
#include "routes.glsl"
#define LOGITS_BINDING 0
#define PICKED_BINDING 1
#include "topk.glsl"

layout(push_constant) uniform Push { uint token_count; };

void main() {
    if (long_x() >= token_count) return;
    rank_experts(long_x());
    for (uint rank = THREAD; rank < ROUTES; rank += THREADS) write_route(long_x(), rank);
}
