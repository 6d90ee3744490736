/* Which numbers are labels. Files count from 0 or from 1 and don't say how far, so the range comes
 * from labels.txt if there is one, and else from the labels themselves. */
#include <ctype.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "trainer/data/format.h"

enum {
    MAX_LIST_BYTES = 16 << 20,
    /* With this many images for each class, a class that is nearly absent is suspect. */
    AMPLE_IMAGES = 4,
};

struct range {
    int first, last;
    const char *origin; /* ends the sentence "label 12 is outside 0 to 9, ..." */
};

struct class_list {
    int lines;
    int numbered; /* lines such as "3:sunflowers" */
    long lowest, highest;
    int first_bare_line;
    bool background; /* Slim's name for a class 0 that ImageNet's records never use */
};

/* Leaves the file in `text` as a string, from UTF-16 too. */
static int read_text(const char *path, struct buffer *text, struct error *error)
{
    size_t size;
    if (file_read_whole(path, MAX_LIST_BYTES, text, &size, error) < 0)
        return -1;
    if (size >= 2 && text->bytes[0] >= 0xFE && text->bytes[1] >= 0xFE) {
        struct buffer wide = *text;
        *text = (struct buffer){0};
        size_t room = 2 * size;
        char *from = (char *)wide.bytes;
        char *to = buffer_reserve(text, room + 1, error);
        iconv_t converter = iconv_open("UTF-8", "UTF-16");
        if ((intptr_t)converter != -1) {
            if (to)
                iconv(converter, &from, &size, &to, &room);
            iconv_close(converter);
        }
        free(wide.bytes);
        if (!to)
            return -1;
        *to = '\0';
        size = size == 0 ? (size_t)(to - (char *)text->bytes) : SIZE_MAX;
    }
    if (strlen((char *)text->bytes) != size)
        return error_set(error, "%s is not text. Save it as UTF-8, one class to a line", path);
    return 0;
}

static bool is_background(const char *name)
{
    return strncmp(name, "background", strlen("background")) == 0;
}

static void add_line(struct class_list *list, const char *line, int line_number)
{
    char *end;
    long number = strtol(line, &end, 10);
    end += strspn(end, " \t");
    if (list->lines++ == 0)
        list->background = is_background(line);
    if (!isdigit((unsigned char)*line) || *end != ':') {
        if (list->first_bare_line == 0)
            list->first_bare_line = line_number;
        return;
    }
    if (list->numbered++ == 0 || number < list->lowest)
        list->lowest = number;
    if (number > list->highest)
        list->highest = number;
    if (number == 0)
        list->background = is_background(end + 1 + strspn(end + 1, " "));
}

static void parse_list(const char *text, struct class_list *list)
{
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
        text += 3;
    for (int line_number = 1; *text; line_number++) {
        text += strspn(text, " \t\x1A");
        size_t length = strcspn(text, "\r\n");
        if (length > 0 && *text != '#')
            add_line(list, text, line_number);
        text += length;
        text += *text == '\r';
        text += *text == '\n';
    }
}

static int range_from_list(const char *path, int lowest_used, int highest_used, struct range *range,
                           struct error *error)
{
    struct buffer text = {0};
    struct class_list list = {0};
    int result = read_text(path, &text, error);
    if (result == 0)
        parse_list((char *)text.bytes, &list);
    free(text.bytes);
    if (result < 0)
        return -1;

    if (list.lines == 0 || list.lines > MAX_CLASSES)
        return error_set(error, "%s lists %d classes. It needs 1 to %d, one to a line", path,
                         list.lines, MAX_CLASSES);
    if (list.numbered > 0 && list.first_bare_line > 0)
        return error_set(error, "%s, line %d: write NUMBER:NAME, as on other lines", path,
                         list.first_bare_line);
    if (list.numbered > 0 && (list.lowest > 1 || list.highest - list.lowest != list.lines - 1))
        return error_set(error,
                         "%s has %d classes numbered %ld to %ld. Number them from 0 or 1, each "
                         "once and with no gap",
                         path, list.lines, list.lowest, list.highest);
    /* A bare list that starts with a background counts from 0, unless labels then lack a line. */
    bool from_one = lowest_used > 0 && !(list.background && highest_used < list.lines);
    range->first = list.numbered > 0 ? (int)list.lowest : from_one;
    range->last = range->first + list.lines - 1;
    if (list.background && lowest_used > 0 && range->last > 0)
        range->first = 1;
    range->origin = "the classes that labels.txt lists";
    return 0;
}

/* Counts the images of each label from 0 to MAX_CLASSES, and returns the highest in use. */
static int count_labels(const struct split *split, int64_t *counts)
{
    int highest = 0;
    for (int64_t i = 0; i < split->count; i++) {
        int32_t label = split->labels[i];
        if (label < 0 || label > MAX_CLASSES)
            continue;
        counts[label]++;
        highest = label > highest ? label : highest;
    }
    return highest;
}

static int count_used(const int64_t *counts, int first, int last)
{
    int used = 0;
    for (int label = first; label <= last; label++)
        used += counts[label] > 0;
    return used;
}

/* The highest class: a rare label beyond a gap is a mistake, not the last of many empty classes. */
static int last_plausible(const int64_t *counts, int highest, int64_t images)
{
    int used = count_used(counts, 0, highest);
    while (used > 1 && counts[highest - 1] == 0 &&
           counts[highest] * AMPLE_IMAGES * used <= images) {
        used--;
        do
            highest--;
        while (counts[highest] == 0);
    }
    return highest;
}

static int check_and_shift(const struct dataset *dataset, struct split *split,
                           const struct range *range, struct error *error)
{
    for (int64_t i = 0; i < split->count; i++) {
        int32_t label = split->labels[i];
        if (label >= range->first && label <= range->last) {
            split->labels[i] -= range->first;
            continue;
        }
        struct buffer buffer = {0};
        struct span image;
        bool damaged =
            dataset->format->fetch && dataset->format->fetch(split, i, &buffer, &image, error) < 0;
        free(buffer.bytes);
        if (damaged)
            return -1; /* the failed checksum is the cause */
        error_format(error, "label %" PRId32 " is out of range: %d to %d are %s", label,
                     range->first, range->last, range->origin);
        return split_blame(split, i, error);
    }
    return 0;
}

static const char *find_list(const struct survey *survey)
{
    for (size_t i = 0; i < survey->own_count; i++)
        if (strcasecmp(survey->listing.entries[i].name, "labels.txt") == 0)
            return survey->listing.entries[i].path;
    return NULL;
}

int labels_settle(struct dataset *dataset, const struct survey *survey, int usual_classes,
                  struct error *error)
{
    struct split *train = &dataset->splits[DATA_TRAIN];
    struct split *test = &dataset->splits[DATA_TEST];
    int64_t *counts = calloc(MAX_CLASSES + 1, sizeof *counts);
    if (!counts)
        return error_set(error, "out of memory");

    /* An ample training set decides alone, so that a stray test label is caught. */
    int64_t images = train->count;
    int highest = count_labels(train, counts);
    int trained = count_used(counts, 0, highest);
    bool ample = images > 0 && images >= (int64_t)AMPLE_IMAGES * trained;
    if (!ample) {
        images += test->count;
        highest = (int)max_u64(highest, count_labels(test, counts));
    }
    int lowest = 0;
    while (lowest < highest && counts[lowest] == 0)
        lowest++;
    struct range range = {lowest == 1, last_plausible(counts, highest, images),
                          "the classes of the other images. Correct it, or list all classes in "
                          "labels.txt"};
    free(counts);

    const char *list = find_list(survey);
    if (list && range_from_list(list, lowest, highest, &range, error) < 0)
        return -1;
    if (!list && usual_classes > 0)
        range = (struct range){lowest > 0, (lowest > 0) + usual_classes - 1,
                               "the usual classes of such files. List any others in labels.txt"};
    if (check_and_shift(dataset, train, &range, error) < 0 ||
        check_and_shift(dataset, test, &range, error) < 0)
        return -1;

    dataset->info.classes = range.last - range.first + 1;
    if (ample && trained < dataset->info.classes)
        log_warning(dataset->log, "%s: only %d of the labels %d to %d have training images",
                    survey->folder, trained, range.first, range.last);
    return 0;
}
