/* The checkpoint folder of psd: carries out a shard's requests in order, off the event loop. */
#ifndef PSD_DISK_H
#define PSD_DISK_H

#include "psd/server.h"

/* The owner sets the second group. */
struct disk {
    struct shard_disk requests;
    struct disk_task *first, *last;

    const char *folder;
    uint64_t max_bytes;
    const struct log *log;
    struct server *server;
};

void disk_init(struct disk *disk);

#endif
