/* The end of a job, and of a worker's part in it: telling every shard of both, and that the final
 * values are stored. */
#pragma once

#include "libworker/core/steps.h"
#include "libworker/core/uploader.h"

struct leaving {
    const struct client_config *config;
    struct membership *member;
    struct controls *controls;
    struct requests *requests;
    struct uploader *uploader;
    const struct steps *steps;

    bool ended;    /* a shard said so */
    bool stopping; /* or that it is to stop */
    bool end_told; /* in this membership */
    bool saw_end;  /* as a member */
    bool stored;   /* the final values, as the shards were told */
    enum {
        PARTING_UNASKED,
        PARTING_ASKED, /* to upload the state that it holds */
        PARTING_UPLOADS,
        PARTING_UPLOADED,
    } parting;
    bool missed_file;  /* it missed the end, and knows of no checkpoint there */
    bool released;     /* by shard 0 */
    uint64_t close_ms; /* of a hurried leave, or 0 */
};

/* A shard says that it has been asked to stop, or that the job has ended. */
void leaving_repeat_end(struct leaving *leaving); /* for a part that has been taken over */
void leaving_hear_stop(struct leaving *leaving);
void leaving_hear_end(struct leaving *leaving, struct point end);

void leaving_hear_left(struct leaving *leaving, struct control *from, const Pb__Left *left);

/* Takes the upload, which is of the state that the caller holds. */
void leaving_begin_upload(struct leaving *leaving, struct upload *upload);

/* The job has ended without this worker. `filed`: its last checkpoint is known to be whole. */
void leaving_miss_end(struct leaving *leaving, struct point end, bool filed);

/* Returns when it is due again, or 0 if the connections are to be closed now. */
uint64_t leaving_advance(struct leaving *leaving, uint64_t now_ms);

void leaving_forget(struct leaving *leaving);
