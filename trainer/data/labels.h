/* Which numbers are labels. Files count from 0 or from 1 and don't say how far, so the range comes
 * from labels.txt if there is one, and else from the labels themselves. */
#pragma once

#include "trainer/data/format.h"

/* For a format that stores labels as numbers: works out the classes, checks every label, and makes
 * them start from 0. labels.txt decides if there is one, then `usual_classes` unless it is 0. */
int labels_settle(struct dataset *dataset, const struct survey *survey, int usual_classes,
                  struct error *error);

/* The same for labels that were places in one-hot lists, which leave no doubt about the range. */
int labels_settle_one_hot(struct dataset *dataset, const struct survey *survey, int classes,
                          struct error *error);
