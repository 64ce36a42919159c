// Adds to the sums of shares.glsl the product of two f32 tiles that are DEPTH deep. A thread's
// operands lie side by side, in fours, so X_EACH and Y_EACH are multiples of four. UNROLL divides DEPTH.

// The spare quad spreads the levels over the memory banks.
const uint X_PITCH = TILE_X / 4 + 1, Y_PITCH = TILE_Y / 4 + 1;
shared vec4 x_tile[DEPTH * X_PITCH], y_tile[DEPTH * Y_PITCH];

#define PLACE(tile, pitch, threads, k, i) tile[(k) * pitch + (i) / (4 * threads) * threads + (i) % threads][(i) / threads % 4]
#define X_TILE(k, x) PLACE(x_tile, X_PITCH, X_THREADS, k, x)
#define Y_TILE(k, y) PLACE(y_tile, Y_PITCH, Y_THREADS, k, y)

void add_tiles() {
    [[dont_unroll]] for (uint first = 0; first < DEPTH; first += UNROLL) UNROLLED(k, UNROLL) {
        vec4 xs[X_EACH / 4], ys[Y_EACH / 4];
        UNROLLED(i, X_EACH / 4) xs[i] = x_tile[(first + k) * X_PITCH + MY_X(i)];
        UNROLLED(j, Y_EACH / 4) ys[j] = y_tile[(first + k) * Y_PITCH + MY_Y(j)];
        UNROLLED(i, X_EACH) UNROLLED(j, Y_EACH) sums[i][j] = fma(xs[i / 4][i % 4], ys[j / 4][j % 4], sums[i][j]);
    }
}
