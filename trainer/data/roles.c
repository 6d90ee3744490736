#include "trainer/data/roles.h"

#include <ctype.h>
#include <string.h>

#include "proto/base/util.h"

struct term {
    const char *text;
    enum role role;
};

static const struct term terms[] = {
    {"train", ROLE_TRAIN},
    {"training", ROLE_TRAIN},
    {"trn", ROLE_TRAIN},
    {"val", ROLE_VALIDATION},
    {"valid", ROLE_VALIDATION},
    {"validate", ROLE_VALIDATION},
    {"validating", ROLE_VALIDATION},
    {"validation", ROLE_VALIDATION},
    {"dev", ROLE_VALIDATION},
    {"eval", ROLE_VALIDATION},
    {"evaluation", ROLE_TEST}, /* Food-11 has it beside "validation" */
    {"test", ROLE_TEST},
    {"testing", ROLE_TEST},
    {"tst", ROLE_TEST},
    {"holdout", ROLE_TEST},
    {"heldout", ROLE_TEST},
};

/* Words that go with the name of a split, and add nothing. */
static const char *const fillers[] = {
    "data",   "dir",     "files", "folder", "image", "images", "imageset", "img", "imgs",
    "labels", "records", "seg",   "set",    "sets",  "split",  "x",        "y",
};

/* Words that the usual rules would cut in two. */
static const struct term phrases[] = {
    {"t10k", ROLE_TEST},     {"hold-out", ROLE_TEST}, {"hold_out", ROLE_TEST},
    {"held-out", ROLE_TEST}, {"held_out", ROLE_TEST},
};

/* After "train", and a separator or none, these make it ROLE_TRAINVAL. The longest comes first. */
static const char *const after_train[] = {"validation", "valid", "val"};

static bool is_letter(char c)
{
    return isalpha((unsigned char)c);
}

/* The length of `term` if the first `room` bytes of `text` start with it, else 0. */
static size_t starts_with(const char *text, size_t room, const char *term)
{
    size_t length = strlen(term);
    return length <= room && strncasecmp(text, term, length) == 0 ? length : 0;
}

/* The length of the spelling of "trainval" that `text` starts with, or 0. */
static size_t trainval_length(const char *text, size_t room)
{
    size_t at = starts_with(text, room, "train");
    if (at == 0)
        return 0;
    at += at < room && text[at] && strchr("_-+ ", text[at]);
    for (size_t i = 0; i < COUNT_OF(after_train); i++) {
        size_t length = starts_with(text + at, room - at, after_train[i]);
        if (length > 0)
            return at + length;
    }
    return 0;
}

/* The length of the longest term or filler that `text` starts with, and its role. */
static size_t first_part(const char *text, size_t room, enum role *role)
{
    size_t longest = trainval_length(text, room);
    *role = longest > 0 ? ROLE_TRAINVAL : ROLE_NONE;
    for (size_t i = 0; i < COUNT_OF(fillers); i++)
        longest = max_u64(longest, starts_with(text, room, fillers[i]));
    for (size_t i = 0; i < COUNT_OF(terms); i++) {
        size_t length = starts_with(text, room, terms[i].text);
        if (length > longest) {
            longest = length;
            *role = terms[i].role;
        }
    }
    return longest;
}

struct word {
    size_t length;
    enum role role;
    int parts; /* terms and fillers, or 0 if it has anything else */
    bool mixed;
};

static bool are_opposed(enum role a, enum role b)
{
    return a != ROLE_NONE && b != ROLE_NONE && role_trains(a) != role_trains(b);
}

static size_t word_length(const char *text)
{
    size_t length = 1;
    while (is_letter(text[length]) &&
           !(islower((unsigned char)text[length - 1]) && isupper((unsigned char)text[length])))
        length++;
    return length;
}

/* `text` starts with a letter. */
static struct word first_word(const char *text)
{
    for (size_t i = 0; i < COUNT_OF(phrases); i++) {
        size_t length = starts_with(text, SIZE_MAX, phrases[i].text);
        if (length > 0 && word_length(text + length - 1) == 1)
            return (struct word){length, phrases[i].role, 1, false};
    }
    size_t joined = trainval_length(text, SIZE_MAX);
    if (joined > 0 && word_length(text + joined - 1) == 1)
        return (struct word){joined, ROLE_TRAINVAL, 1, false};
    struct word word = {.length = word_length(text)};
    for (size_t at = 0; at < word.length; word.parts++) {
        enum role role;
        size_t length = first_part(text + at, word.length - at, &role);
        if (length == 0)
            return (struct word){.length = word.length};
        word.mixed |= are_opposed(word.role, role);
        word.role = role == ROLE_NONE ? word.role : role;
        at += length;
    }
    return word;
}

struct naming role_of_name(const char *name)
{
    struct naming naming = {.plainness = NAME_PLAIN};
    for (size_t at = 0; name[at];) {
        if (!is_letter(name[at])) {
            at++;
            continue;
        }
        struct word word = first_word(name + at);
        if (word.parts == 0)
            naming.plainness = NAME_LOOSE;
        if (word.parts == 1 && word.length == strlen(name))
            naming.plainness = NAME_BARE;
        if (word.role != ROLE_NONE) {
            naming.mixed |= word.mixed || are_opposed(naming.role, word.role);
            naming.role = word.role;
            naming.word_at = at;
        }
        at += word.length;
    }
    if (naming.role == ROLE_NONE)
        naming.plainness = NAME_LOOSE;
    return naming;
}

static bool same_letters(const char *a, const char *b)
{
    for (;; a++, b++) {
        while (*a && !is_letter(*a))
            a++;
        while (*b && !is_letter(*b))
            b++;
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return *a == *b;
    }
}

enum role role_of_twin(const char *name, const char *training)
{
    const char *train = strcasestr(training, "train");
    if (!train || strncasecmp(name, training, train - training) != 0)
        return ROLE_NONE;
    name += train - training;
    const char *rest = train + strlen("train");
    rest += starts_with(rest, SIZE_MAX, "ing");
    for (size_t i = 0; i < COUNT_OF(terms); i++) {
        size_t length = starts_with(name, SIZE_MAX, terms[i].text);
        if (length > 0 && role_is_held_out(terms[i].role) && same_letters(name + length, rest))
            return terms[i].role;
    }
    return ROLE_NONE;
}

bool role_hinted(const char *name)
{
    return strcasestr(name, "test") || strcasestr(name, "val");
}
