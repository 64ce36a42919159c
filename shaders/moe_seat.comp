#version 460
// Groups a step's routes by expert, in one workgroup. Each expert's seats start at a multiple of
// BENCH, so a matrix kernel that takes BENCH tokens at a time meets one expert. The order within
// an expert varies from run to run, but no result depends on it.
#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "routes.glsl"

layout(constant_id = 3) const uint BENCH = 8;
// How many routes in a row read the same row of x.
layout(constant_id = 4) const uint SHARE = 1;
// Whether the routes are those of the step's tokens, so that padding can be skipped.
layout(constant_id = 5) const bool PER_TOKEN = false;

layout(binding = 0) readonly buffer Tokens { Token tokens[]; };
layout(binding = 1) readonly buffer Routes { vec2 routes[]; };
layout(binding = 2) writeonly buffer Seats { Seat seats[]; };
layout(binding = 3) writeonly buffer Places { uint places[]; };
layout(push_constant) uniform Push { uint route_count; uint seat_count; };

shared uint counts[EXPERTS];
shared uint next_seats[EXPERTS];

// A plain atomicAdd has the scope of the device, which takes a feature that may be off.
#define TAKE_ONE(counter) atomicAdd(counter, 1u, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed)

bool is_live(uint route) { return !PER_TOKEN || tokens[route / ROUTES].live != 0; }

void main() {
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    for (uint seat = THREAD; seat < seat_count; seat += THREADS) seats[seat] = Seat(0, 0, 0, 0);
    barrier();
    for (uint route = THREAD; route < route_count; route += THREADS) {
        const uint expert = expert_of(routes[route]);
        if (is_live(route)) TAKE_ONE(counts[expert]);
    }
    barrier();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        uint benches = 0;
        for (uint before = 0; before < expert; before++) benches += CEIL_DIV(counts[before], BENCH);
        next_seats[expert] = benches * BENCH;
    }
    groupMemoryBarrier();
    barrier();
    for (uint route = THREAD; route < route_count; route += THREADS) {
        const uint expert = expert_of(routes[route]);
        const uint seat = is_live(route) ? TAKE_ONE(next_seats[expert]) : NO_SEAT;
        places[route] = seat;
        if (seat != NO_SEAT) seats[seat] = Seat(expert, route, route / SHARE, 1);
    }
}
