#version 460
// Matrices of (rows, inner) times (inner, columns) in f32, in tiles that pass through shared memory.
// With several `splits` of the inner axis, `result` holds each one's sums, for gemm_finish.
//
// If it CONVOLVES, `a` holds the filters, and the second matrix is read from the images in `b`: a
// column for each image and position, and a row for each channel and tap. The batch is of groups.
#include "common.glsl"
#include "finishing.glsl"
#include "windows.glsl"

layout(constant_id = 3) const uint TILE_X = 32;  // Columns.
layout(constant_id = 4) const uint TILE_Y = 32;  // Rows.
layout(constant_id = 5) const uint X_EACH = 4;
layout(constant_id = 6) const uint Y_EACH = 4;
layout(constant_id = 10) const bool CONVOLVES = false;
layout(constant_id = 11) const bool TRANSPOSED = false;
// The window again, since dividing by a constant is far cheaper.
layout(constant_id = 12) const uint WINDOW_WIDTH = 1;
layout(constant_id = 13) const uint TAPS = 1;
const uint DEPTH = 16;
#include "shares.glsl"
const uint UNROLL = 8;
#include "outer.glsl"

layout(binding = 0) readonly buffer A { float a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(push_constant) uniform Push {
    uint rows; uint columns; uint inner; uint batch; uint positions; uint splits; WINDOW_FIELDS
};

// Where an item of a tile is, as (k, row or column). Neighbouring items are neighbours in memory.
#define ALONG_INNER(item, side) uvec2((item) / (8 * side) * 8 + (item) % 8, (item) / 8 % side)
#define B_ITEM(item) (TRANSPOSED ? ALONG_INNER(item, TILE_X) : uvec2((item) / TILE_X, (item) % TILE_X))

float fetched_a[CEIL_DIV(DEPTH * TILE_Y, THREADS)], fetched_b[CEIL_DIV(DEPTH * TILE_X, THREADS)];
uint matrix, first_row, first_column;
// Of a convolution. THREADS is a multiple of TILE_X, so a thread always fetches one column.
uint first_channel;
uvec2 corner;

float second(uint k, uint column) {
    if (!CONVOLVES) return b[matrix * inner * columns + (TRANSPOSED ? column * inner + k : k * columns + column)];
    const uvec2 pixel = corner + uvec2(k % WINDOW_WIDTH, k % TAPS / WINDOW_WIDTH) * uvec2(dilation_x, dilation_y);
    return IS_INSIDE(pixel) ? b[((first_channel + k / TAPS) * height + pixel.y) * width + pixel.x] : 0.0;
}

// Rows and columns past the end repeat the last.
void fetch(uint first) {
    SHARED_OUT(item, DEPTH * TILE_Y) {
        const uvec2 at = ALONG_INNER(item, TILE_Y) + uvec2(first, first_row);
        fetched_a[turn] = at.x < inner ? a[(matrix * rows + min(at.y, rows - 1)) * inner + at.x] : 0.0;
    }
    SHARED_OUT(item, DEPTH * TILE_X) {
        const uvec2 at = B_ITEM(item) + uvec2(first, first_column);
        fetched_b[turn] = at.x < inner ? second(at.x, min(at.y, columns - 1)) : 0.0;
    }
}

void stage() {
    SHARED_OUT(item, DEPTH * TILE_Y) Y_TILE(ALONG_INNER(item, TILE_Y).x, ALONG_INNER(item, TILE_Y).y) = fetched_a[turn];
    SHARED_OUT(item, DEPTH * TILE_X) X_TILE(B_ITEM(item).x, B_ITEM(item).y) = fetched_b[turn];
}

void main() {
    const uint down = CEIL_DIV(rows, TILE_Y), across = CEIL_DIV(columns, TILE_X), tiles = down * across;
    const uint split = long_x() / (tiles * batch), strides = CEIL_DIV(inner, DEPTH);
    if (split >= splits) return;
    matrix = long_x() / tiles % batch;
    first_row = long_x() % down * TILE_Y;
    first_column = long_x() / down % across * TILE_X;
    if (CONVOLVES) {
        const uint column = min(first_column + THREAD % TILE_X, columns - 1);
        first_channel = (column / positions * batch + matrix) * (inner / TAPS);
        corner = CORNER(column % positions);
    }
    const uint begin = split * strides / splits * DEPTH, end = (split + 1) * strides / splits * DEPTH;
    UNROLLED(i, X_EACH) UNROLLED(j, Y_EACH) sums[i][j] = 0.0;
    fetch(begin);
    [[dont_unroll]] for (uint first = begin; first < end; first += DEPTH) {
        stage();
        barrier();
        if (first + DEPTH < end) fetch(first + DEPTH);
        add_tiles();
        barrier();
    }
    UNROLLED(i, X_EACH) {
        const uint column = first_column + MY_X(i), image = CONVOLVES ? column / positions : 0;
        const uint top = (split * columns + image * positions) * batch * rows + column - image * positions;
        UNROLLED(j, Y_EACH) {
            const uint row = first_row + MY_Y(j), channel = matrix * rows + row;
            if (row < rows && column < columns) finish(top + channel * positions, CONVOLVES ? channel : column, sums[i][j]);
        }
    }
}
