#version 460
// Looks up rows of a table. A table larger than a binding comes in slices, from `first_row`.
#include "common.glsl"
#include "matrices.glsl"

// Whether a negative id, ~i, stands for the token that an earlier step left in feed[i].
layout(constant_id = 7) const bool FED = false;

layout(binding = 3) readonly buffer Ids { int ids[]; };
layout(binding = 4) readonly buffer Feed { int feed[]; };
layout(binding = 5) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint count; uint first_row; uint rows; uint table_rows; float scale; };

void main() {
    fill_codebook();
    const uint at = global_thread();
    if (at >= count) return;
    int id = ids[at / COLUMNS];
    if (FED && id < 0) id = feed[min(~id, feed.length() - 1)];
    const uint row = uint(clamp(id, 0, int(table_rows) - 1)) - first_row;
    if (row < rows) result[at] = scale * fetch_weight(0, row, at % COLUMNS);
}
