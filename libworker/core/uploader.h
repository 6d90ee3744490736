/* The state of a job whose workers hold its variables, on its way to the shards. Each gets its part
 * over the control connection, as it would get a seed. */
#pragma once

#include "libworker/core/controls.h"
#include "proto/tensors.h"

struct upload {
    struct point point;
    bool parting;
    uint32_t count;
    struct upload_part {
        struct tensors *tensors;
        uint32_t sent; /* frames */
        bool answered;
        struct gather gather;
    } parts[]; /* by shard */
};

struct uploader {
    struct controls *controls;
    struct upload *current; /* NULL unless one is under way */
    bool due;               /* the channels have yet to hear of it */
    struct error failure;   /* of the last */
};

/* Copies the state. `values` goes by variable, and may hold NULLs. It needs no lock. */
struct upload *upload_create(const Pb__Job *spec, uint32_t shard_count, const float *const *values,
                             const void *rest, size_t rest_bytes, struct error *error);
void upload_free(struct upload *upload); /* which may be NULL */

/* Takes the upload. None is under way. */
void uploader_begin(struct uploader *uploader, struct upload *upload, struct point point,
                    bool parting);

/* ---- For the channels' thread */

void uploader_poll(struct uploader *uploader);
void uploader_send(struct uploader *uploader, const struct remote *shard); /* from its `drained` */
void uploader_receive(struct uploader *uploader, const struct remote *shard,
                      const Pb__Uploaded *answer);

/* Once the connections are closed. */
void uploader_forget(struct uploader *uploader);
