// What every kernel starts with.
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint THREADS = 64;
// Aligned runs of this many threads share a subgroup. The real subgroup may be wider.
layout(constant_id = 2) const uint LANES = 1;

#define THREAD gl_LocalInvocationID.x
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
// Each of `total` items goes to one thread of the workgroup. `turn` counts a thread's items.
#define SHARED_OUT(item, total) UNROLLED(turn, CEIL_DIV(total, THREADS)) \
    for (uint item = turn * THREADS + THREAD, once = 0; once == 0 && ((total) % THREADS == 0 || item < (total)); once++)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

const float LOWEST = -3.0e38;
#define INFINITY uintBitsToFloat(0x7F800000u)
const float F16_MAX = 65504.0;
const uint PAGE_TOKENS = 64;

// One token of a step. `pages` is where its sequence's page table starts. `live` is 0 for padding.
struct Token { uint position; uint slot; uint pages; uint live; };
// Any other live token is part of a rehearsal, and stays out of the KV cache.
const uint STORED = 1;

// An axis holds only 65,535 workgroups, so a long one continues along z.
uint long_x() { return gl_WorkGroupID.x + gl_WorkGroupID.z * gl_NumWorkGroups.x; }
uint long_y() { return gl_WorkGroupID.y + gl_WorkGroupID.z * gl_NumWorkGroups.y; }
uint global_thread() { return long_x() * THREADS + THREAD; }

// Reductions over aligned teams of up to LANES threads. Every member gets the result.
float team_sum(float value, const uint team) {
    UNROLLED(bit, 6) if ((1u << bit) < team) value += subgroupShuffleXor(value, 1u << bit);
    return value;
}

float team_max(float value, const uint team) {
    UNROLLED(bit, 6) if ((1u << bit) < team) value = max(value, subgroupShuffleXor(value, 1u << bit));
    return value;
}

// Four multiply-adds, where adding a `dot` takes five instructions.
float add_dot(float sum, vec4 a, vec4 b) { return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum)))); }

// Some GPUs turn x / infinity into NaN.
float sigmoid(float x) { return x < -80.0 ? 0.0 : 1.0 / (1.0 + exp(-x)); }

// Unlike `clamp`, it keeps a NaN.
float within_f16(float x) { return abs(x) > F16_MAX ? sign(x) * F16_MAX : x; }

void unpack_halves(uvec4 halves, out vec4 low, out vec4 high) {
    low = vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
    high = vec4(unpackHalf2x16(halves.z), unpackHalf2x16(halves.w));
}
