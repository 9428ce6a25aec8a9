/* ledger.h - the lines in flight, as the store knows them. For the store's thread.
 *
 * A line is marked as in flight before it starts, and the mark goes with its result or a clean stop. So a mark that a
 * new daemon finds is a death. */
#pragma once

#include "kimid/jobs/flight.h"
#include "kimid/jobs/shares.h"

/* Once, before any line is taken. */
int ledger_count_deaths(jobs *j, kd_error *err);
/* Writes the flights that have landed and frees them, and with `save_all` the others' tokens too, all or nothing. */
int ledger_record(jobs *j, bool save_all, kd_error *err);
/* Gives the lines that fill the claims' shares, all or nothing. With `alone`, just the one line that has
 * been through the most deaths. */
int ledger_take(jobs *j, bool alone, flight **taken, kd_error *err);
/* Gives an opened flight's parts their saved tokens. */
int ledger_restore(flight *f, kd_error *err);
