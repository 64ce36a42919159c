// The push constants of a window that slides over images. A line is an image of height 1.
#define WINDOW_FIELDS \
    uint height; uint width; uint result_height; uint result_width; uint window_height; uint window_width; \
    uint stride_y; uint stride_x; uint dilation_y; uint dilation_x; uint pad_y; uint pad_x;

// Where a result's window begins, and how far into it a tap lies. Padding wraps to a huge number.
#define CORNER(position) \
    (uvec2((position) % result_width, (position) / result_width) * uvec2(stride_x, stride_y) - uvec2(pad_x, pad_y))
#define TAP(tap) (uvec2((tap) % window_width, (tap) / window_width) * uvec2(dilation_x, dilation_y))
#define IS_INSIDE(pixel) ((pixel).x < width && (pixel).y < height)
