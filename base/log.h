/* log.h - the daemon's log: one line a call on standard error, from any thread. It never holds users' text. */
#pragma once

/* The values are syslog's priorities, which the journal gets in place of a label. */
typedef enum kd_log_level { KD_ERROR = 3, KD_WARNING = 4, KD_INFO = 6 } kd_log_level;

void kd_log(kd_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));
