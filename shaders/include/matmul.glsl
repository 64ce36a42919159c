// The frame of a tiled matmul without cooperative matrices. A workgroup multiplies GROUP_ROWS rows
// by GROUP_TOKENS tokens over one of SPLITS ranges of columns, STRIDE columns at a time. Each
// thread sums ROWS_EACH rows for TOKENS_EACH tokens. `partials` is as in matmul_tiles.
// The including file defines `fetch`, which reads a stride into registers, `stage`, which moves it
// to shared memory, and `add_stride`.
#include "matrices.glsl"
#include "routes.glsl"

layout(constant_id = 10) const uint ROWS0 = 16;
layout(constant_id = 11) const uint ROWS1 = 0;
layout(constant_id = 12) const uint ROWS2 = 0;
layout(constant_id = 13) const uint GROUP_ROWS = 64;
layout(constant_id = 14) const uint GROUP_TOKENS = 16;
layout(constant_id = 15) const uint STRIDE = 32;
layout(constant_id = 16) const uint SPLITS = 1;
layout(constant_id = 17) const uint ROWS_EACH = 4;
layout(constant_id = 18) const uint TOKENS_EACH = 4;
// Whether the rows of x are the step's tokens, so that padding can be skipped.
layout(constant_id = 19) const bool PER_TOKEN = false;
// Whether the next stride waits in registers while this one is multiplied.
layout(constant_id = 20) const bool AHEAD = false;
// Whether a stride has no loop or branch within it, which takes more registers. It needs AHEAD.
layout(constant_id = 21) const bool STRAIGHT = false;

layout(binding = 3) readonly buffer Tokens { Token tokens[]; };
layout(binding = 3) readonly buffer SortedRoutes { SortedRoute sorted[]; };
layout(binding = 4) writeonly buffer Partials { float partials[]; };
layout(push_constant) uniform Push { uint token_count; uint padded_tokens; };

const uint TILE_X = GROUP_ROWS, TILE_Y = GROUP_TOKENS, X_EACH = ROWS_EACH, Y_EACH = TOKENS_EACH;
#include "shares.glsl"

#define FIRST_TOKEN (gl_WorkGroupID.x * GROUP_TOKENS)

uint first_row, expert_row;

uint rows_of(uint part) { return BY_PART(part, ROWS0, ROWS1, ROWS2); }

// Where the workgroup's rows and tokens are. Those past the end repeat the last.
uint matrix_row(uint part, uint row) { return expert_row + min(first_row + row, rows_of(part) - 1); }

uint x_row(uint token) {
    const uint at = min(FIRST_TOKEN + token, token_count - 1);
    return SORTED ? sorted[at].x_row : at;
}

void fetch(const uint part, uint stride);
void stage(const uint type);
void add_stride(const uint type);

void multiply(const uint part, uint group, uint part_at) {
    first_row = group * GROUP_ROWS;
    const uint split = gl_WorkGroupID.z;
    const uint begin = split * (COLUMNS / STRIDE) / SPLITS, end = (split + 1) * (COLUMNS / STRIDE) / SPLITS;
    UNROLLED(r, ROWS_EACH) UNROLLED(t, TOKENS_EACH) sums[r][t] = 0.0;
    if (AHEAD) fetch(part, begin);
    [[dont_unroll]] for (uint stride = begin; stride < end; stride++) {
        if (!AHEAD) fetch(part, stride);
        stage(type_of(part));
        if (STRAIGHT) fetch(part, min(stride + 1, end - 1));
        barrier();
        if (!STRAIGHT && AHEAD && stride + 1 < end) fetch(part, stride + 1);
        add_stride(type_of(part));
        barrier();
    }
    UNROLLED(r, ROWS_EACH) UNROLLED(t, TOKENS_EACH) {
        const uint token = split * padded_tokens + FIRST_TOKEN + MY_Y(t), row = first_row + MY_X(r);
        if (row < rows_of(part)) partials[token * (ROWS0 + ROWS1 + ROWS2) + part_at + row] = sums[r][t];
    }
}

void main() {
    if (PER_TOKEN && tokens[FIRST_TOKEN].live == 0) return;
    expert_row = SORTED ? sorted[FIRST_TOKEN].expert * ROWS0 : 0;
    fill_codebook();
    const uint groups0 = CEIL_DIV(ROWS0, GROUP_ROWS), groups1 = CEIL_DIV(ROWS1, GROUP_ROWS);
    const uint group = gl_WorkGroupID.y;
    if (ROWS1 == 0 || group < groups0) multiply(0, group, 0);
    else if (ROWS2 == 0 || group < groups0 + groups1) multiply(1, group - groups0, ROWS0);
    else multiply(2, group - groups0 - groups1, ROWS0 + ROWS1);
}
