#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

void kd_log(kd_log_level level, const char *format, ...) {
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    const char *label = level == KD_ERROR ? "error: " : level == KD_WARNING ? "warning: " : "";
    fprintf(stderr, "%s: %s%s\n", program_invocation_short_name, label, line);
}
