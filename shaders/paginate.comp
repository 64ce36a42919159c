#version 460
// Lays out a batch of texts as the attention kernels expect sequences: each text's keys and values
// in f16 pages of its own, and the tables of pages and of work. A thread takes one octet.
#include "common.glsl"

layout(constant_id = 3) const uint OCTETS = 1;  // Of a token.
// The tokens in a piece of work: 1 for a Query of attention.comp, or else a Run.
layout(constant_id = 4) const uint TOGETHER = 1;

layout(binding = 0) readonly buffer KeyRows { vec4 key_rows[]; };
layout(binding = 1) readonly buffer ValueRows { vec4 value_rows[]; };
layout(binding = 2) readonly buffer Lengths { int lengths[]; };
layout(binding = 3) writeonly buffer Keys { uvec4 keys[]; };
layout(binding = 4) writeonly buffer Values { uvec4 values[]; };
layout(binding = 5) writeonly buffer Pages { uint pages[]; };
layout(binding = 6) writeonly buffer Work { uvec4 work[]; };
layout(push_constant) uniform Push { uint count; uint padded_length; };

uvec2 halves_of(vec4 quad) {
    UNROLLED(i, 4) quad[i] = within_f16(quad[i]);
    return uvec2(packHalf2x16(quad.xy), packHalf2x16(quad.zw));
}

void main() {
    const uint item = global_thread(), token = item / OCTETS;
    if (item >= count) return;
    const uint text = token / padded_length, position = token % padded_length;
    const uint first_page = text * CEIL_DIV(padded_length, PAGE_TOKENS), page = first_page + position / PAGE_TOKENS;
    const uint at = (first_page * PAGE_TOKENS + position) * OCTETS + item % OCTETS;
    keys[at] = uvec4(halves_of(key_rows[2 * item]), halves_of(key_rows[2 * item + 1]));
    values[at] = uvec4(halves_of(value_rows[2 * item]), halves_of(value_rows[2 * item + 1]));
    if (item % OCTETS != 0) return;
    if (position % PAGE_TOKENS == 0) pages[page] = page;
    if (position % TOGETHER != 0) return;
    // A run's keys end at its position plus its count, and the position may wrap below zero.
    const uint seen = clamp(lengths[text], 1, int(padded_length)), tokens = min(TOGETHER, padded_length - position);
    work[text * CEIL_DIV(padded_length, TOGETHER) + position / TOGETHER] =
        TOGETHER == 1 ? uvec4(token, seen, first_page, 0) : uvec4(token, tokens, seen - tokens, first_page);
}
