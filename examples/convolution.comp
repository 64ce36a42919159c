#version 460
// A 2-D convolution with zero padding, a bias and ReLU. A workgroup makes one tile of one output
// channel. For each input channel, it stages that tile and its halo in shared memory.

layout(local_size_x_id = 0, local_size_y_id = 1) in;
layout(constant_id = 2) const uint RADIUS = 1;

layout(binding = 0) readonly buffer Image { float image[]; };      // channels, height, width
layout(binding = 1) readonly buffer Filters { float filters[]; };  // outputs, channels, SIDE, SIDE
layout(binding = 2) readonly buffer Biases { float biases[]; };
layout(binding = 3) writeonly buffer Result { float result[]; };   // outputs, height, width
layout(push_constant) uniform Push { uint channels; uint height; uint width; };

const uint SIDE = 2 * RADIUS + 1;
const uint TILE_WIDTH = gl_WorkGroupSize.x + 2 * RADIUS, TILE_HEIGHT = gl_WorkGroupSize.y + 2 * RADIUS;

shared float tile[TILE_HEIGHT * TILE_WIDTH];

void stage_tile(uint channel) {
    const uvec2 corner = gl_WorkGroupID.xy * gl_WorkGroupSize.xy - RADIUS;
    const uint threads = gl_WorkGroupSize.x * gl_WorkGroupSize.y;
    for (uint i = gl_LocalInvocationIndex; i < TILE_HEIGHT * TILE_WIDTH; i += threads) {
        // Above and left of the image, a coordinate wraps to a huge one.
        const uvec2 at = corner + uvec2(i % TILE_WIDTH, i / TILE_WIDTH);
        tile[i] = at.x < width && at.y < height ? image[(channel * height + at.y) * width + at.x] : 0.0;
    }
}

void main() {
    const uvec3 pixel = gl_GlobalInvocationID, local = gl_LocalInvocationID;
    float sum = biases[pixel.z];
    for (uint channel = 0; channel < channels; channel++) {
        stage_tile(channel);
        barrier();
        const uint first = (pixel.z * channels + channel) * SIDE * SIDE;
        for (uint y = 0; y < SIDE; y++) {
            for (uint x = 0; x < SIDE; x++) {
                sum += tile[(local.y + y) * TILE_WIDTH + local.x + x] * filters[first + y * SIDE + x];
            }
        }
        barrier();
    }
    if (pixel.x < width && pixel.y < height) result[(pixel.z * height + pixel.y) * width + pixel.x] = max(sum, 0.0);
}
