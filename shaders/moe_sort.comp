#version 460
// Sorts a step's routes by expert, one expert a workgroup. Each expert's places start at a multiple
// of TILE_TOKENS, so a matrix kernel that takes TILE_TOKENS tokens at a time meets one expert. The order within
// an expert varies from run to run, but no result depends on it.
#include "common.glsl"
#include "atomics.glsl"
#include "reduce.glsl"
#include "routes.glsl"

layout(constant_id = 3) const uint TILE_TOKENS = 8;
// How many routes in a row read the same row of x.
layout(constant_id = 4) const uint SHARE = 1;
// Whether the routes are those of the step's tokens, so that padding can be skipped.
layout(constant_id = 5) const bool PER_TOKEN = false;

layout(binding = 0) readonly buffer Tokens { Token tokens[]; };
layout(binding = 1) readonly buffer Routes { vec2 routes[]; };
// Each is a SortedRoute, in one store.
layout(binding = 2) writeonly buffer SortedRoutes { uvec4 sorted[]; };
layout(binding = 3) writeonly buffer Places { uint places[]; };
layout(push_constant) uniform Push { uint route_count; uint place_count; };

shared uint counts[EXPERTS];
shared uint taken;

#define TAKE_ONE(counter) atomicAdd(counter, 1u, IN_WORKGROUP)

bool is_live(uint route) { return !PER_TOKEN || tokens[route / ROUTES].live != 0; }

uint places_before(uint end) {
    uint tiles = 0;
    for (uint expert = THREAD; expert < end; expert += THREADS) tiles += CEIL_DIV(counts[expert], TILE_TOKENS);
    return uint(workgroup_sum(float(tiles))) * TILE_TOKENS;
}

void main() {
    const uint mine = gl_WorkGroupID.x;
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    if (THREAD == 0) taken = 0;
    barrier();
    for (uint route = THREAD; route < route_count; route += THREADS) {
        const uint expert = expert_of(routes[route]);
        if (is_live(route)) TAKE_ONE(counts[expert]);
    }
    barrier();
    const uint first = places_before(mine), in_use = places_before(EXPERTS);
    for (uint route = THREAD; route < route_count; route += THREADS) {
        if (expert_of(routes[route]) != mine) continue;
        const uint place = is_live(route) ? first + TAKE_ONE(taken) : NO_PLACE;
        places[route] = place;
        if (place != NO_PLACE) sorted[place] = uvec4(mine, route, route / SHARE, 1);
    }
    const uint end = CEIL_DIV(counts[mine], TILE_TOKENS) * TILE_TOKENS;
    for (uint i = counts[mine] + THREAD; i < end; i += THREADS) sorted[first + i] = uvec4(0);
    for (uint place = in_use + global_thread(); place < place_count; place += EXPERTS * THREADS) sorted[place] = uvec4(0);
}
