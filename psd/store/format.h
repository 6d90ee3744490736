/* One checkpoint file: its name, and its contents as docs/checkpoints.md describes them. */
#ifndef PSD_CHECKPOINT_FORMAT_H
#define PSD_CHECKPOINT_FORMAT_H

#include <limits.h>

#include "proto/base/safetensors.h"
#include "psd/store/checkpoint.h"

struct part_path {
    char text[PATH_MAX + NAME_MAX]; /* one that does not fit is too long for the system, too */
};

struct part_path part_path(const char *folder, struct part part);

/* Reads a part, without its position, from the start of a file's name. Returns the rest of the
 * name, or NULL if it is not ours. */
const char *part_from_name(const char *name, struct part *part);

/* A file whose header and job have been checked. */
struct part_file {
    struct safetensors *tensors;
    struct part part;
    void *job;
    size_t job_size;
};

/* Only a good file needs closing. For the others, `error` names the path. A read that fails is
 * tried a few times. */
enum part_state part_open(struct part_file *file, const char *path, struct part part,
                          struct error *error);
void part_close(struct part_file *file);

/* In folder.c. `visit` gets each file whose name starts with a part, and the rest of that name. */
typedef int (*visit_fn)(void *context, const char *path, struct part part, const char *rest,
                        struct error *error);
int folder_visit(const char *folder, visit_fn visit, void *context, struct error *error);
int folder_remove_file(const char *path, struct error *error);

#endif
