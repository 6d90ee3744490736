/* What a name says that a file or folder is for. Case never matters. A word ends at anything but a
 * letter and before a capital, and may be a compound such as "testset" or "traindata". */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum role {
    ROLE_NONE,
    ROLE_TRAIN,
    ROLE_TRAINVAL, /* the training and validation data together */
    ROLE_VALIDATION,
    ROLE_TEST,
    ROLE_COUNT,
};

/* How little else a name says. */
enum plainness {
    NAME_LOOSE, /* "bullet train", or one without a role */
    NAME_PLAIN, /* "training_set", "val2017" */
    NAME_BARE,  /* "Train" */
};

struct naming {
    enum role role; /* of the last word that has one */
    enum plainness plainness;
    size_t word_at; /* the offset of that word, or 0 */
    bool mixed;     /* it has both a training and a held-out word, so `role` is only a guess */
};

/* Follows the path in the refusal of a mixed name. */
#define MIXED_NAME                                                                                 \
    "is named both for training and for testing. Keep one such word in its name, or call it "      \
    "trainval if it holds the training and validation data together"

struct naming role_of_name(const char *name);

static inline bool role_trains(enum role role)
{
    return role == ROLE_TRAIN || role == ROLE_TRAINVAL;
}

static inline bool role_is_held_out(enum role role)
{
    return role == ROLE_VALIDATION || role == ROLE_TEST;
}

/* The role of `name` if its letters are those of `training` with a held-out word in place of
 * "train", as in "catstest" beside "catstrain". Else ROLE_NONE. */
enum role role_of_twin(const char *name, const char *training);

/* True if "test" or "val" is anywhere in it, if only as in "contest". */
bool role_hinted(const char *name);
