// Where a step's recurrent state comes from and goes. worker/kernels/tables.py fills both tables.

const uint NO_SLOT = 0xFFFFFFFFu;  // As a source, it stands for zeros.

// `count` is 0 in padding.
struct Run { uint token; uint count; uint source; uint position; };
// One token: the slot that the state is saved to after it, its index in its run, and that run's.
struct Turn { uint save; uint index; uint count; uint source; };

layout(binding = 0) readonly buffer Turns { Turn turns[]; };
