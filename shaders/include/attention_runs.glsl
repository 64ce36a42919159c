// What the attention kernels for runs of consecutive tokens are given, besides the caches.

// `count` is 0 in padding.
struct Run { uint token; uint count; uint position; uint pages; };

layout(binding = 0) readonly buffer Work { Run work[]; };
layout(binding = 1) readonly buffer Pages { uint pages[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };
