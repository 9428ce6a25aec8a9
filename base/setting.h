/* setting.h - how a room declares its settings. Each is both a flag (--name) and a key of the configuration file.
 * A room keeps a struct of values and a table of these, ended by a zeroed entry; the daemon parses into the struct. */
#pragma once

#include <stddef.h>

typedef enum kd_setting_type {
    KD_SETTING_SWITCH, /* bool */
    KD_SETTING_COUNT,  /* size_t, from `least` to `most` */
    KD_SETTING_SIZE,   /* size_t, in bytes: 512M, 8G */
    KD_SETTING_NUMBER, /* double, from `least` to `most` */
    KD_SETTING_CHOICE, /* an enum or int: the index in `choices` */
    KD_SETTING_TEXT,   /* const char * */
} kd_setting_type;

typedef struct kd_setting {
    const char *name;
    kd_setting_type type;
    size_t offset;              /* of the value in the room's struct */
    const char *initial;        /* the default as a user would type it; NULL leaves the value zero */
    const char *help;           /* one line */
    const char *const *choices; /* ends with NULL */
    double least, most;         /* a `most` of 0 means no upper limit */
} kd_setting;
