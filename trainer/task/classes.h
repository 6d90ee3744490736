/* Which class of a saved model each class of the data is. Names decide. Where either side lacks
 * them, position does, and the log says so. */
#pragma once

#include "trainer/data/dataset.h"

/* A JSON list, which the caller frees. A name is a string, or a list of bytes if it is not UTF-8; a
 * label's number is an integer. Returns NULL if memory runs out. */
char *classes_to_text(const struct class_names *names);

/* The reverse. Returns false, and leaves `names` empty, for any other text. */
bool classes_from_text(const char *text, struct class_names *names);

/* The last layer of a file of weights. */
struct saved_head {
    const char *path; /* for messages */
    int64_t classes;
    struct class_names names; /* empty, or one for each class */
};

/* Each sets `*places` to the head's class for each class of the data, or -1 where it has none; or
 * to NULL if position decides. Free it even after a failure.
 *
 * To score a split, the head must have every class that has images there. */
int classes_match_to_score(const struct saved_head *head, const struct dataset *dataset,
                           enum data_split split, const struct log *log, int **places,
                           struct error *error);
int classes_match_to_train(const struct saved_head *head, const struct class_names *data,
                           const struct log *log, int **places, struct error *error);
