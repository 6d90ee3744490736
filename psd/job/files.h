/* A job's checkpoint files on this shard, and the saves and the load that are under way. */
#pragma once

#include "psd/job/chains.h"
#include "psd/job/snapshots.h"
#include "psd/store/catalog.h"

struct files {
    const struct job_env *env;
    const struct generation *generation;
    struct chains *chains;
    struct catalog *catalog; /* which all parts of the job on this shard share */
    struct save *saves;      /* oldest first */
    bool loading;
    struct part loading_part;
    uint64_t load_ticket;
    struct session *loader;    /* NULL once it has gone */
    struct error read_failure; /* of the last load, if that may pass */
    uint32_t row_reads;
};

/* Takes the snapshot, which files_saved() gives back. False when out of memory. */
bool files_save(struct files *files, struct snapshot *snapshot);
struct snapshot *files_saved(struct files *files, const char *failure);

/* Reads the newest file that serves for `wanted`, within the memory that other jobs leave. The
 * second returns who asked, or NULL. */
void files_load(struct files *files, struct session *loader, struct part wanted);
struct session *files_loaded(struct files *files, const char *failure, bool lasting);

/* Asks for a reading's next block. The second takes note of the answer. */
void files_read_rows(struct files *files, struct row_reading *reading);
void files_note_read(struct files *files, struct part file, const char *failure, bool lasting);

void files_forget_session(struct files *files, const struct session *session);

/* Of its oldest save and of its load, or UINT64_MAX. The disk answers the lowest of a job first. */
uint64_t files_ticket(const struct files *files, bool of_load);

/* Without a word to the disk. */
void files_free(struct files *files);

/* Whether its tensors must stay as they are. */
static inline bool files_are_busy(const struct files *files, const struct snapshots *snapshots)
{
    return files->saves || files->loading || files->row_reads > 0 || snapshots->seals > 0 ||
           snapshots->of_files > 0;
}
