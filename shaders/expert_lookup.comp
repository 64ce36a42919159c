#version 460
// Finds a step's experts in the device's cache, in one workgroup, and turns its routes to experts
// into routes to slots. The lowest missing expert takes the least recently used slot, and so on.
//
// A step that may need more experts than there are slots BYPASSES the cache. It gathers its experts
// in a temporary stack, and leaves the cache as it was.
#include "common.glsl"
#include "atomics.glsl"
#include "fetches.glsl"
#include "routes.glsl"

layout(constant_id = 3) const uint SLOTS = 1;
layout(constant_id = 4) const bool BYPASSES = false;
// Whether the routes are those of the step's tokens, so that padding can be skipped.
layout(constant_id = 5) const bool PER_TOKEN = false;

layout(binding = 0) readonly buffer Tokens { Token tokens[]; };
layout(binding = 1) readonly buffer Routes { vec2 routes[]; };
// For each slot, its expert plus one and the time of its last use. Then the time, in steps.
layout(binding = 2) buffer Table { uvec2 table[]; };
layout(binding = 3) writeonly buffer Rerouted { vec2 rerouted[]; };
layout(binding = 4) writeonly buffer Fetches { uvec2 fetches[]; };
// Hits and misses, for each lookup of the step.
layout(binding = 5) writeonly buffer Counts { uvec2 counts[]; };
layout(push_constant) uniform Push { uint route_count; uint number; };

const uint UNUSED = 0xFFFFFFFFu, MISSING = 0xFFFFFFFEu;
shared uint slot_of[EXPERTS];
// First the age of each slot, and then the experts to copy, in order.
shared uint notes[EXPERTS];
shared uint oldest_first[SLOTS];
shared uint hits, misses;

bool is_live(uint route) { return !PER_TOKEN || tokens[route / ROUTES].live != 0; }
bool is_copied(uint expert) { return BYPASSES ? slot_of[expert] != UNUSED : slot_of[expert] == MISSING; }

void mark_hits(uint now) {
    for (uint slot = THREAD; slot < SLOTS; slot += THREADS) {
        const uvec2 entry = table[slot];
        const bool is_hit = entry.x != 0 && slot_of[entry.x - 1] == MISSING;
        notes[slot] = is_hit ? 0 : max(1, now - entry.y);
        if (!is_hit) continue;
        slot_of[entry.x - 1] = slot;
        atomicAdd(hits, 1u, IN_WORKGROUP);
        if (!BYPASSES) table[slot].y = now;
    }
}

void rank_slots() {
    for (uint slot = THREAD; slot < SLOTS; slot += THREADS) {
        uint older = 0;
        for (uint other = 0; other < SLOTS; other++) {
            older += uint(notes[other] > notes[slot] || (notes[other] == notes[slot] && other < slot));
        }
        oldest_first[older] = slot;
    }
}

void list_copies() {
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        if (!is_copied(expert)) continue;
        uint before = 0;
        for (uint other = 0; other < expert; other++) before += uint(is_copied(other));
        notes[before] = expert;
    }
}

void main() {
    const uint now = table[SLOTS].x + 1;
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) slot_of[expert] = UNUSED;
    if (THREAD == 0) hits = misses = 0;
    barrier();
    for (uint route = THREAD; route < route_count; route += THREADS) {
        if (is_live(route)) atomicMin(slot_of[expert_of(routes[route])], MISSING, IN_WORKGROUP);
    }
    barrier();
    mark_hits(now);
    barrier();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        if (slot_of[expert] == MISSING) atomicAdd(misses, 1u, IN_WORKGROUP);
    }
    barrier();
    if (!BYPASSES && misses > 0) rank_slots();
    barrier();
    list_copies();
    memoryBarrierBuffer();
    barrier();
    const uint copies = BYPASSES ? hits + misses : misses;
    for (uint i = THREAD; i < copies; i += THREADS) {
        const uint expert = notes[i], held = slot_of[expert], slot = BYPASSES ? i : oldest_first[i];
        fetches[1 + i] = uvec2(held == MISSING ? expert : held | FROM_CACHE, slot);
        slot_of[expert] = slot;
        if (!BYPASSES) table[slot] = uvec2(expert + 1, now);
    }
    barrier();
    for (uint route = THREAD; route < route_count; route += THREADS) {
        rerouted[route] = vec2(is_live(route) ? slot_of[expert_of(routes[route])] : 0, routes[route].y);
    }
    if (THREAD != 0) return;
    fetches[0] = uvec2(copies, 0);
    counts[number] = uvec2(hits, misses);
    if (!BYPASSES) table[SLOTS].x = now;
}
