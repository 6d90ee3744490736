/* Folders of JPEG and PNG files, one for each class: either directly in the data set's folder, or
 * under train/ and val/. Classes are numbered in the order of their names, as in torchvision. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "trainer/data/format.h"
#include "trainer/data/image.h"

enum {
    MAX_DEPTH = 8 /* below a class folder */
};

#define FOREIGN_EXTENSIONS "bmp gif webp tif tiff ppm pgm heic avif jxl"

struct walk {
    struct split *split;
    int32_t label;
    size_t foreign; /* images in formats that cannot be read */
};

static bool recognises(const struct entry *entry)
{
    return entry->is_folder;
}

static int fetch(const struct split *split, int64_t index, struct buffer *buffer,
                 struct span *image, struct error *error)
{
    if (file_read_whole(split->files[index], MAX_ENCODED_BYTES, buffer, &image->size, error) < 0)
        return IMAGE_BROKEN;
    image->bytes = buffer->bytes;
    return 0;
}

/* A usual extension is taken on trust, since opening a million files would take minutes. */
static bool is_image(struct entry *entry)
{
    struct error ignored;
    return has_extension(entry->name, IMAGE_EXTENSIONS) ||
           (entry_sniff(entry, &ignored) == 0 && !entry->gzip &&
            image_recognised(entry->head, sizeof entry->head));
}

static int add_file(struct walk *walk, struct entry *entry, struct error *error)
{
    struct split *split = walk->split;
    if (!is_image(entry)) {
        walk->foreign += has_extension(entry->name, FOREIGN_EXTENSIONS);
        return 0;
    }
    int32_t *labels = array_extend(split->labels, split->count, sizeof *labels, error);
    if (!labels)
        return -1;
    split->labels = labels;
    if (split_add_file(split, entry->path, error) < 0)
        return -1;
    labels[split->count++] = walk->label;
    split->digest = XXH3_64bits_withSeed(entry->name, strlen(entry->name), split->digest);
    return 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): MAX_DEPTH bounds it */
static int add_folder(struct walk *walk, const char *folder, int depth, struct error *error)
{
    if (depth > MAX_DEPTH)
        return error_set(error,
                         "%s lies more than %d folders below its class. Remove any link "
                         "that leads in a circle",
                         folder, MAX_DEPTH);
    struct listing listing = {0};
    int result = listing_add(&listing, folder, error);
    for (size_t i = 0; result == 0 && i < listing.count; i++)
        if (!listing.entries[i].is_folder)
            result = add_file(walk, &listing.entries[i], error);
    for (size_t i = 0; result == 0 && i < listing.count; i++)
        if (listing.entries[i].is_folder)
            result = add_folder(walk, listing.entries[i].path, depth + 1, error);
    listing_free(&listing);
    return result;
}

/* Lists only the folders. */
static int list_classes(struct listing *classes, const char *folder, struct error *error)
{
    int result = listing_add(classes, folder, error);
    size_t kept = 0;
    for (size_t i = 0; i < classes->count; i++) {
        if (classes->entries[i].is_folder)
            classes->entries[kept++] = classes->entries[i];
        else
            free(classes->entries[i].path);
    }
    classes->count = kept;
    return result;
}

/* `all` has the data set's classes, and `own` those of this split. Both are sorted. */
static int add_split(struct dataset *dataset, enum data_split which, const struct listing *all,
                     const struct listing *own, struct error *error)
{
    struct walk walk = {.split = &dataset->splits[which]};
    for (size_t i = 0; i < own->count; i++) {
        const struct entry *folder = &own->entries[i];
        while ((size_t)walk.label < all->count &&
               strcmp(all->entries[walk.label].name, folder->name) != 0)
            walk.label++;
        if ((size_t)walk.label == all->count)
            return error_set(error,
                             "%s is a class that the training set lacks. Rename or remove it",
                             folder->path);
        dataset_progress(dataset, "class folder", i + 1, own->count);
        int64_t before = walk.split->count;
        if (add_folder(&walk, folder->path, 0, error) < 0)
            return -1;
        if (which == DATA_TRAIN && walk.split->count == before)
            return error_set(
                error, "the class folder %s is empty of JPEG and PNG files. Fill or remove it",
                folder->path);
    }
    if (walk.foreign > 0)
        log_warning(dataset->log, "ignoring %zu %s image%s in formats other than JPEG and PNG",
                    walk.foreign, which == DATA_TRAIN ? "training" : "test", plural(walk.foreign));
    return 0;
}

static bool holds_folder(const struct survey *survey, const struct entry *parent)
{
    size_t length = strlen(parent->name);
    for (size_t i = survey->own_count; i < survey->listing.count; i++) {
        const struct entry *entry = &survey->listing.entries[i];
        if (entry->is_folder && strncmp(entry->name, parent->name, length) == 0 &&
            entry->name[length] == '/')
            return true;
    }
    return false;
}

/* Finds the folder of class folders of each split. A "train" that holds no folders is a class,
 * like "bus", unless all its neighbours are named for splits too. */
static void find_roots(const struct survey *survey, const struct log *log, const char *roots[2])
{
    const struct entry *by_role[ROLE_TEST + 1] = {0};
    for (size_t i = 0; i < survey->own_count; i++) {
        const struct entry *entry = &survey->listing.entries[i];
        if (entry->is_folder)
            by_role[role_of_word(entry->name, strlen(entry->name))] = entry;
    }
    const struct entry *train = by_role[ROLE_TRAIN];
    const struct entry *test = by_role[by_role[ROLE_VALIDATION] ? ROLE_VALIDATION : ROLE_TEST];
    if (by_role[ROLE_NONE] && !(train && holds_folder(survey, train))) {
        roots[DATA_TRAIN] = survey->folder;
        return;
    }
    if (by_role[ROLE_NONE])
        log_info(log, "taking the classes from %s, and ignoring folders such as %s", train->path,
                 by_role[ROLE_NONE]->path);
    roots[DATA_TRAIN] = train ? train->path : NULL;
    roots[DATA_TEST] = test ? test->path : NULL;
}

static int open_folder(struct dataset *dataset, const struct survey *survey, struct error *error)
{
    const char *roots[2] = {0};
    struct listing classes[2] = {0};
    find_roots(survey, dataset->log, roots);
    enum data_split main_split = roots[DATA_TRAIN] ? DATA_TRAIN : DATA_TEST;
    const struct listing *all = &classes[main_split];

    int result = 0;
    for (int s = DATA_TRAIN; result == 0 && s <= DATA_TEST; s++)
        if (roots[s])
            result = list_classes(&classes[s], roots[s], error);
    if (result == 0 && (all->count < 2 || all->count > MAX_CLASSES))
        result = error_set(error,
                           "%s has %zu class folder%s. It needs one for each of 2 to %d "
                           "classes",
                           roots[main_split], all->count, plural(all->count), MAX_CLASSES);
    for (int s = DATA_TRAIN; result == 0 && s <= DATA_TEST; s++)
        result = add_split(dataset, s, all, &classes[s], error);
    if (result == 0 && roots[DATA_TEST] && dataset->splits[DATA_TEST].count == 0)
        log_warning(dataset->log, "%s has no images in class folders, so there is no test set",
                    roots[DATA_TEST]);
    dataset->info.classes = (int)all->count;
    listing_free(&classes[DATA_TRAIN]);
    listing_free(&classes[DATA_TEST]);
    return result;
}

const struct format folder_format = {
    .name = "class folders",
    .recognises = recognises,
    .open = open_folder,
    .fetch = fetch,
};
