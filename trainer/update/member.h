/* What any job on shards needs of libworker, whoever holds its values: joining, waiting, ending. */
#pragma once

#include "trainer/update/method.h"

/* For `do result = lw_...; while (member_again(update, result))`. */
bool member_again(const struct update *update, int result);

/* Turns a failure of libworker into -1 and a sentence, and passes any other result on. */
int member_check(const struct update *update, int result, struct error *error);

/* Makes update->worker, with the settings of the options. `host` is as for update_join(). */
int member_create(struct update *update, const struct update *host, struct error *error);

/* After the variables have been declared. */
int member_join(struct update *update, struct error *error);

/* What update_finish() gives for this result of lw_finish(). */
int member_judge_finish(const struct update *update, int result, struct error *error);
