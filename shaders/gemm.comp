#version 460
// Matrices of (rows, inner) times (inner, columns) in f32, in tiles that pass through shared memory.
// A thread makes EACH by EACH results. Along y are the tiles of rows, and then the batch.
//
// If it CONVOLVES, `a` holds the filters, and the second matrix is read from the images in `b`: a
// column for each position, and a row for each channel and tap. The batch is of images and groups.
#include "common.glsl"
#include "functions.glsl"
#include "windows.glsl"

layout(constant_id = 3) const uint SIDE = 8;  // THREADS is its square.
layout(constant_id = 4) const uint EACH = 4;
layout(constant_id = 5) const bool CONVOLVES = false;
layout(constant_id = 6) const bool TRANSPOSED = false;
layout(constant_id = 7) const bool BIASED = false;
layout(constant_id = 8) const bool RESIDUAL = false;
layout(constant_id = 9) const uint ACTIVATION = 30;
const uint TILE = SIDE * EACH, DEPTH = 16;

layout(binding = 0) readonly buffer A { float a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(binding = 2) readonly buffer Bias { float bias[]; };
layout(binding = 3) readonly buffer Extra { float extra[]; };
layout(binding = 4) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint rows; uint columns; uint inner; uint batch; uint groups; WINDOW_FIELDS };

// The padding keeps the threads that store along `inner` in different banks.
shared float a_tile[DEPTH][TILE + 1];
shared float b_tile[DEPTH][TILE + 1];

float second(uint matrix, uint k, uint column) {
    if (k >= inner || column >= columns) return 0.0;
    if (!CONVOLVES) return b[matrix * inner * columns + (TRANSPOSED ? column * inner + k : k * columns + column)];
    const uint taps = window_height * window_width;
    const uvec2 pixel = CORNER(column) + TAP(k % taps);
    return IS_INSIDE(pixel) ? b[((matrix * (inner / taps) + k / taps) * height + pixel.y) * width + pixel.x] : 0.0;
}

void main() {
    const uint row_tiles = CEIL_DIV(rows, TILE), matrix = long_y() / row_tiles;
    if (matrix >= batch) return;
    const uint first_row = long_y() % row_tiles * TILE, first_column = gl_WorkGroupID.x * TILE;
    const uint of_a = CONVOLVES ? matrix % groups : matrix, y = THREAD / SIDE, x = THREAD % SIDE;
    float sums[EACH][EACH];
    UNROLLED(i, EACH) UNROLLED(j, EACH) sums[i][j] = 0.0;
    for (uint first = 0; first < inner; first += DEPTH) {
        for (uint item = THREAD; item < DEPTH * TILE; item += THREADS) {
            const uint row = first_row + item / DEPTH, k = first + item % DEPTH;
            a_tile[item % DEPTH][item / DEPTH] = row < rows && k < inner ? a[(of_a * rows + row) * inner + k] : 0.0;
            const uvec2 at = TRANSPOSED ? uvec2(item % DEPTH, item / DEPTH) : uvec2(item / TILE, item % TILE);
            b_tile[at.x][at.y] = second(matrix, first + at.x, first_column + at.y);
        }
        barrier();
        for (uint k = 0; k < DEPTH; k++) {
            float across[EACH];
            UNROLLED(j, EACH) across[j] = b_tile[k][x + j * SIDE];
            UNROLLED(i, EACH) {
                const float down = a_tile[k][y + i * SIDE];
                UNROLLED(j, EACH) sums[i][j] += down * across[j];
            }
        }
        barrier();
    }
    UNROLLED(i, EACH) UNROLLED(j, EACH) {
        const uint row = first_row + y + i * SIDE, column = first_column + x + j * SIDE;
        if (row >= rows || column >= columns) continue;
        const uint at = (matrix * rows + row) * columns + column;
        const float added = BIASED ? bias[CONVOLVES ? of_a * rows + row : column] : 0.0;
        result[at] = of_one(ACTIVATION, sums[i][j] + added + (RESIDUAL ? extra[at] : 0.0));
    }
}
