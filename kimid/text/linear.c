#include "kimid/text/linear.h"

linear_place linear_advance(linear_place place, control c) {
    if (place == LINEAR_START)
        place = c >= CONTROL_IM_USER && c <= CONTROL_IM_SYSTEM ? LINEAR_LABEL : LINEAR_CONTENT;
    switch (c) {
    case CONTROL_IM_MIDDLE:
        return place == LINEAR_LABEL ? LINEAR_CONTENT : place;
    case CONTROL_SECTION_BEGIN:
        return LINEAR_SECTION;
    case CONTROL_SECTION_END:
        return LINEAR_CONTENT;
    case CONTROL_CALL_BEGIN:
        return LINEAR_CALL_ID;
    case CONTROL_ARGUMENT_BEGIN:
        return place == LINEAR_CALL_ID ? LINEAR_ARGUMENTS : place;
    case CONTROL_CALL_END:
        return place > LINEAR_SECTION ? LINEAR_SECTION : place;
    default:
        return place;
    }
}

kd_slice linear_call_name(kd_slice id) {
    kd_slice name = kd_slice_starts_with(id, LINEAR_ID_PREFIX) ? kd_slice_from(id, strlen(LINEAR_ID_PREFIX)) : id;
    size_t end = name.size;
    while (end && isdigit((unsigned char)name.data[end - 1]))
        end--;
    if (end && end < name.size && name.data[end - 1] == ':')
        name.size = end - 1;
    return name;
}
