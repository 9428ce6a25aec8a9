/* activation.h - listening sockets that systemd made. Their files are its own, and outlive the daemon. */
#pragma once

#include "kimid/server/listeners.h"

/* Returns 1 with the sockets that this process was given, or 0 when there are none. */
int activation_inherit(listeners **out, kd_error *err);
