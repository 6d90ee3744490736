/* What became of the job's final values, and the commands with which the user gets them. */
#pragma once

#include "libworker/core/leaving.h"

/* Leaves `text` as it is if the shards keep none. */
void results_describe_kept(const struct leaving *leaving, struct error *text);

/* The result of lw_finish(). Sets *unstored if the last checkpoint failed, and warns of it once. */
int results_judge(const struct leaving *leaving, bool *unstored, struct error *error);
