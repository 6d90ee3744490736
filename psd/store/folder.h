/* A folder of checkpoints, which several shards may share. The files of the job `default` lie in
 * it, and those of another in jobs/NAME. Only files with our names are ever read, moved or deleted.
 * Every call blocks, and may run on any thread. */
#pragma once

#include "proto/base/log.h"
#include "psd/store/format.h"

struct folder {
    char path[PATH_MAX]; /* one that does not fit is too long for the system, too */
};

/* The subfolder for one run, which is laid out like its root. */
struct folder folder_of_id(const char *root, uint64_t id);

/* Where the files of the job with that name lie. */
struct folder folder_of_name(const char *root, const char *name);

/* `visit` gets each name that has files in `root`, or may have, and the folder of those. */
typedef int (*name_visit_fn)(void *context, const char *name, const char *folder,
                             struct error *error);
int folder_visit_names(const char *root, name_visit_fn visit, void *context, struct error *error);

/* `visit` gets each file whose name starts with a part, and the rest of that name. */
typedef int (*visit_fn)(void *context, const char *path, struct part part, const char *rest,
                        struct error *error);
int folder_visit(const char *folder, visit_fn visit, void *context, struct error *error);
int folder_remove_file(const char *path, struct error *error);

/* Makes the folder if need be, and checks that it can be written. */
int checkpoint_prepare(const char *folder, struct error *error);

/* Before a part is written: deletes the temporary files that its earlier writers left there. */
void checkpoint_clear(const char *folder, struct part part);

struct scan {
    const struct log *log;

    /* `spec` is the packed Job, valid during the call. */
    void (*found)(void *context, const char *name, struct part part, const void *spec, size_t size);
    void *context;

    const char *name; /* of the only job that is wanted, or NULL */

    /* It is in the state folder, where files may belong to other sets, and none is an error. */
    bool lenient;
};

/* Reads only headers and jobs. A damaged file is named in the log, skipped and left where it is.
 * One that cannot be read is an error if its job is the one that the folder was named for. Any
 * other is found with only what its name says, so that it holds up its own job and no other. */
int checkpoint_scan(const char *root, const struct scan *scan, struct error *error);

/* In both, a file that is already gone is no error. The first also deletes the row files up to that
 * part which no other names. Setting aside moves the file and that shard's row files to the same
 * place in folder_of_id(), which no scan looks into. */
int checkpoint_remove(const char *folder, struct part part, struct error *error);
int checkpoint_set_aside(const char *root, const char *name, struct part part, struct error *error);

/* After a part was written: deletes the row file of one that it has replaced. */
void checkpoint_tidy(const char *folder, struct part part);
