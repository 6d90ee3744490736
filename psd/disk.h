/* The checkpoint folder of psd: carries out each job's requests in order, off the event loop. */
#pragma once

#include "psd/depository.h"
#include "psd/server.h"

#define DEFAULT_CHECKPOINT_SECS 300
#define CHAINED_BYTES (256 * KIB)

struct disk {
    struct shard_disk requests;
    struct disk_queue *queues; /* one for each job that has a task or holds a folder */
    struct place place;
    char whole_path[PATH_MAX];
    struct depository depository;
    const char *advice;
    struct server *server;
    bool settling;
};

/* `folder` is the user's choice, or NULL for the state folder. Nothing is touched yet. `advice`
 * ends the error if the state folder cannot be used. */
int disk_init(struct disk *disk, const char *folder, const char *advice,
              const struct shard_config *config, struct server *server, struct error *error);

/* Prepares the folder, and tells the server's shard what it holds. */
int disk_open(struct disk *disk, struct error *error);

/* Before server_close(), since they report to the shard: lets its tasks end, and the deposits that
 * are arriving. It begins to pass no more files on. `disk` may be zeros. */
void disk_settle(struct disk *disk);

/* The same for a process that lives on, which also lets go of its folders. */
void disk_close(struct disk *disk);
