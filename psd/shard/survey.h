/* What a member tells the operator of its set, and does for them. */
#pragma once

#include "psd/shard/posts.h"

/* For message_free(). NULL when out of memory. */
Pb__SetReport *survey_describe(const struct posts *posts, const char *refusal);

/* Why the set should not lose a shard now, as a string that lasts; or NULL. */
const char *survey_find_weakness(const struct set *set);

void survey_answer(const struct posts *posts, struct set *set, struct channel *channel,
                   const Pb__Survey *survey);
