/* size.h - how large an image becomes. */
#pragma once

#include "kimid/image/image.h"

/* The size after resampling, for at most `max_tokens` unless that is 0. It never exceeds `upright`. */
image_size image_resolve_size(const image_config *config, image_size upright, size_t max_tokens);

/* In patches, after padding to whole tokens. */
image_size image_grid(const image_config *config, image_size resized);

size_t image_tokens(const image_config *config, image_size resized);
