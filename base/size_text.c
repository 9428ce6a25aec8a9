#include "base/size_text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char UNITS[] = "KMGTP";

bool kd_size_parse(const char *text, size_t *out) {
    char *rest;
    double bytes = strtod(text, &rest);
    if (rest == text || rest != text + strspn(text, "0123456789."))
        return false;
    rest += strspn(rest, " ");
    const char *unit = *rest ? strchr(UNITS, toupper((unsigned char)*rest)) : NULL;
    if (unit) {
        bytes *= (double)(1ULL << 10 * (unit - UNITS + 1));
        rest += strcasecmp(rest + 1, "iB") == 0 ? 2 : 1;
    }
    if ((*rest && strcasecmp(rest, "B") != 0) || bytes >= 0x1p63)
        return false;
    *out = (size_t)bytes;
    return true;
}

kd_size_words kd_size_format(size_t bytes) {
    kd_size_words words;
    double amount = (double)bytes;
    int unit = -1;
    for (; amount >= 1024 && UNITS[unit + 1]; unit++)
        amount /= 1024;
    if (unit < 0)
        snprintf(words.text, sizeof words.text, "%zu B", bytes);
    else
        snprintf(words.text, sizeof words.text, "%.1f %ciB", amount, UNITS[unit]);
    return words;
}
