#version 460
// RMS norm times a gain, one row or head a workgroup. Elements past the gain's end pass through.
// The result may then be added to `extra`, or gated by it, and multiplied by one `factor`.
#include "common.glsl"
#include "activations.glsl"
#include "reduce.glsl"

const uint ALONE = 0, ADDED = 1, GATED = 2;
layout(constant_id = 3) const uint WIDTH = 1;
layout(constant_id = 4) const uint NORMED = 1;
layout(constant_id = 5) const uint ENDING = 0;
layout(constant_id = 6) const bool SCALED = false;

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Gain { float gain[]; };
layout(binding = 2) writeonly buffer Result { float result[]; };
layout(binding = 3) readonly buffer Extra { float extra[]; };
layout(binding = 4) readonly buffer Factor { float factor[]; };

layout(push_constant) uniform Push { uint rows; float eps; };

// So many passes stay in registers, and their loads are all in flight at once.
const uint KEPT = CEIL_DIV(WIDTH, THREADS) < 8 ? CEIL_DIV(WIDTH, THREADS) : 8;

// An element, its gain, and what it is combined with.
vec3 fetch(uint i) {
    const uint at = long_x() * WIDTH + min(i, WIDTH - 1);
    return vec3(x[at], gain[min(i, NORMED - 1)], ENDING == ALONE ? 0.0 : extra[at]);
}

void store(uint i, vec3 fetched, float norm, float scale) {
    float value = i < NORMED ? fetched.x * norm * fetched.y : fetched.x;
    if (ENDING != ALONE) value = ENDING == ADDED ? value + fetched.z : activate(fetched.z, value);
    if (i < WIDTH) result[long_x() * WIDTH + i] = value * scale;
}

void main() {
    if (long_x() >= rows) return;
    const float scale = SCALED ? factor[0] : 1.0;
    vec3 kept[KEPT];
    float square = 0.0;
    UNROLLED(pass, KEPT) kept[pass] = fetch(pass * THREADS + THREAD);
    UNROLLED(pass, KEPT) if (pass * THREADS + THREAD < NORMED) square += kept[pass].x * kept[pass].x;
    for (uint i = KEPT * THREADS + THREAD; i < NORMED; i += THREADS) square += fetch(i).x * fetch(i).x;
    const float norm = inversesqrt(workgroup_sum(square) / NORMED + eps);
    UNROLLED(pass, KEPT) store(pass * THREADS + THREAD, kept[pass], norm, scale);
    for (uint i = KEPT * THREADS + THREAD; i < WIDTH; i += THREADS) store(i, fetch(i), norm, scale);
}
