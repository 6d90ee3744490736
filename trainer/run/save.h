/* --save, and where the model goes when that fails. */
#pragma once

#include "trainer/run/run.h"

/* Writes --save, if it was given. */
int run_save(struct run *run, struct team *team, struct error *error);

/* The same for the first team's last values, which must not be lost. If the write fails, the worker
 * leaves them with the shards and this fails, or it stores them elsewhere and the run fails later.
 */
int run_save_last(struct run *run, struct error *error);
