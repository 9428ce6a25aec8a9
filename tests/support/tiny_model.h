/* tiny_model.h - a loaded fixture in one line. Link test_tiny_model. */
#pragma once

#include "kimid/load/load.h"

/* "tiny-linear", "tiny-k3" or "tiny-k31". A failure fails the test. */
model *tiny_model(const char *name, model_quant quant, size_t threads);
/* With any settings; `model` is a fixture's name or an absolute path, and `cache_dir` defaults to the scratch folder.
 */
loader *tiny_loader(load_settings settings);
/* For a suite's .fini: frees every model, and calls scratch_remove. */
void tiny_models_free(void);
