#version 460
// A pool, or a convolution with too few filters in a group to fill a tile. One result a thread.
#include "common.glsl"
#include "finishing.glsl"
#include "windows.glsl"

const uint LARGEST = 0, AVERAGE = 1, CONVOLUTION = 2;
layout(constant_id = 3) const uint KIND = 0;

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Filters { float filters[]; };
// A group has so many channels and filters. For a pool, both are 1.
layout(push_constant) uniform Push { uint count; uint channels; uint group_filters; uint filter_count; WINDOW_FIELDS };

void main() {
    const uint element = global_thread(), area = result_height * result_width, taps = window_height * window_width;
    if (element >= count) return;
    const uint plane = element / area, own = plane % filter_count;
    const uvec2 corner = CORNER(element % area);
    float found = KIND == LARGEST ? -INFINITY : 0.0, seen = 0.0;
    for (uint tap = 0; tap < taps; tap++) {
        const uvec2 pixel = corner + TAP(tap);
        if (!IS_INSIDE(pixel)) continue;
        seen += 1.0;
        for (uint channel = 0; channel < channels; channel++) {
            const float value = x[((plane / group_filters * channels + channel) * height + pixel.y) * width + pixel.x];
            if (KIND == LARGEST) found = of_two(MAX, found, value);
            else found += KIND == AVERAGE ? value : value * filters[(own * channels + channel) * taps + tap];
        }
    }
    finish(element, own, KIND == AVERAGE ? found / seen : found);
}
