// How a workgroup's threads share a tile of results, of TILE_X by TILE_Y. Each sums X_EACH by Y_EACH,
// and neighbouring threads take neighbouring x. The including file defines those four.

const uint X_THREADS = TILE_X / X_EACH, Y_THREADS = TILE_Y / Y_EACH;  // The second is even.

// Four threads in a row make a square, so pairs read the same operands. That halves the time that
// NVIDIA's shared memory takes.
#define THREAD_X (THREAD / 2 % X_THREADS)
#define THREAD_Y (THREAD / (2 * X_THREADS) * 2 + THREAD % 2)
#define MY_X(i) ((i) * X_THREADS + THREAD_X)
#define MY_Y(j) ((j) * Y_THREADS + THREAD_Y)

float sums[X_EACH][Y_EACH];
