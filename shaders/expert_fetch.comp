#version 460
// Copies the listed experts of one stack into slots. Workgroups share an expert along x.
#include "common.glsl"
#include "fetches.glsl"

// The bytes that a thread moves at a time: 16, or 2 for experts of an odd size.
layout(constant_id = 3) const uint UNIT = 16;
layout(constant_id = 4) const bool BYPASSES = false;
const uint EACH = 4;

layout(binding = 0) readonly buffer Fetches { uvec2 fetches[]; };
layout(binding = 1) readonly buffer Host { uvec4 host[]; };
layout(binding = 1) readonly buffer HostBy2 { uint16_t host_by2[]; };
layout(binding = 2) readonly buffer Cache { uvec4 cache[]; };
layout(binding = 2) readonly buffer CacheBy2 { uint16_t cache_by2[]; };
layout(binding = 3) writeonly buffer Result { uvec4 result[]; };
layout(binding = 3) writeonly buffer ResultBy2 { uint16_t result_by2[]; };
layout(push_constant) uniform Push { uint units; };

uvec4 load(uint at, bool is_cached) {
    if (BYPASSES && is_cached) return UNIT == 16 ? cache[at] : uvec4(uint(cache_by2[at]));
    return UNIT == 16 ? host[at] : uvec4(uint(host_by2[at]));
}

void main() {
    if (gl_WorkGroupID.y >= fetches[0].x) return;
    const uvec2 fetch = fetches[1 + gl_WorkGroupID.y];
    const uint first = long_x() * THREADS * EACH + THREAD, source = (fetch.x & ~FROM_CACHE) * units;
    // All loads go first, since each takes a round trip on the bus.
    uvec4 loaded[EACH];
    UNROLLED(i, EACH) loaded[i] = load(source + min(first + i * THREADS, units - 1), fetch.x >= FROM_CACHE);
    UNROLLED(i, EACH) {
        const uint at = first + i * THREADS;
        if (at >= units) break;
        if (UNIT == 16) result[fetch.y * units + at] = loaded[i];
        else result_by2[fetch.y * units + at] = uint16_t(loaded[i].x);
    }
}
