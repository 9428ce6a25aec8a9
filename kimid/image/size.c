#include "kimid/image/size.h"

#include <math.h>

#include "base/numbers.h"

image_size image_grid(const image_config *config, image_size resized) {
    size_t unit = config->patch * IMAGE_MERGE;
    return (image_size){kd_div_up(resized.width, unit) * IMAGE_MERGE, kd_div_up(resized.height, unit) * IMAGE_MERGE};
}

size_t image_tokens(const image_config *config, image_size resized) {
    image_size grid = image_grid(config, resized);
    return (grid.width / IMAGE_MERGE) * (grid.height / IMAGE_MERGE);
}

/* Moonshot's arithmetic, whose rounding must stay as it is: a width of 8366 becomes 7167, not 7168. */
static image_size fit_checkpoint(const image_config *config, image_size size) {
    size_t side = config->side_patches * config->patch;
    size_t patches = kd_max(1, size.width / config->patch) * kd_max(1, size.height / config->patch);
    double scale = fmin(1, sqrt((double)config->patch_budget / (double)patches));
    scale = fmin(scale, (double)side / (double)kd_max(size.width, size.height));
    return (image_size){kd_min(side, kd_max(1, (size_t)((double)size.width * scale))),
                        kd_min(side, kd_max(1, (size_t)((double)size.height * scale)))};
}

static image_size with_longer_side(image_size size, size_t length) {
    size_t longer = kd_max(size.width, size.height);
    return (image_size){kd_max(1, size.width * length / longer), kd_max(1, size.height * length / longer)};
}

/* The largest size of the same shape, by bisection, since padding defeats a formula. One pixel always fits. */
static image_size fit_tokens(const image_config *config, image_size size, size_t max_tokens) {
    size_t fits = 1, too_long = kd_max(size.width, size.height);
    while (too_long - fits > 1) {
        size_t length = (fits + too_long) / 2;
        if (image_tokens(config, with_longer_side(size, length)) <= max_tokens)
            fits = length;
        else
            too_long = length;
    }
    return with_longer_side(size, fits);
}

image_size image_resolve_size(const image_config *config, image_size upright, size_t max_tokens) {
    image_size size = fit_checkpoint(config, upright);
    return max_tokens && image_tokens(config, size) > max_tokens ? fit_tokens(config, size, max_tokens) : size;
}

/* The budget counts whole patches, a by b; a part of a patch and the padding add less than IMAGE_MERGE + 1 to each.
 * That weighs most in the longest shape that the limits allow. */
size_t image_max_tokens(const image_config *config) {
    size_t a = config->side_patches, b = kd_div_up(config->patch_budget, a), slack = IMAGE_MERGE + 1;
    size_t side = a * config->patch;
    return kd_min((a + slack) * (b + slack) / IMAGE_MERGE / IMAGE_MERGE,
                  image_tokens(config, (image_size){side, side}));
}
