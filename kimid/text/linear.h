/* linear.h - the shape of a Kimi-Linear turn, for writing it and for reading it. */
#pragma once

#include "kimid/text/vocabulary.h"

#define LINEAR_ID_PREFIX "functions."

/* From LINEAR_SECTION on, each lies inside the one before. */
typedef enum linear_place {
    LINEAR_START,
    LINEAR_LABEL,
    LINEAR_CONTENT,
    LINEAR_SECTION,
    LINEAR_CALL_ID,
    LINEAR_ARGUMENTS,
} linear_place;

/* The place after a token; CONTROL_COUNT stands for any that is not a control. */
linear_place linear_advance(linear_place place, control c);
/* The NAME in functions.NAME:INDEX. Either end may be missing. */
kd_slice linear_call_name(kd_slice id);
