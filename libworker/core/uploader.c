#include "libworker/core/uploader.h"

#include <stdlib.h>
#include <string.h>

#include "proto/piece.h"

/* The job's description, with what is stored marked, and the rest as one more variable. */
static uint8_t *pack_spec(const Pb__Job *spec, const float *const *values, uint64_t rest_count,
                          size_t *size)
{
    size_t count = spec->n_variables;
    Pb__Variable *variables = calloc(count + 1, sizeof *variables);
    Pb__Job job = *spec;
    job.variables = calloc(++job.n_variables, sizeof(Pb__Variable *));
    uint8_t *bytes = NULL;
    if (variables && job.variables) {
        pb__variable__init(&variables[count]);
        variables[count].name = REST_NAME;
        variables[count].kind = VARIABLE_HELD;
        variables[count].n_shape = 1;
        variables[count].shape = &rest_count;
        for (size_t i = 0; i <= count; i++) {
            variables[i] = i < count ? *spec->variables[i] : variables[i];
            variables[i].stored = i == count || values[i];
            job.variables[i] = &variables[i];
        }
        bytes = malloc(pb__job__get_packed_size(&job));
        *size = bytes ? pb__job__pack(&job, bytes) : 0;
    }
    free(variables);
    free(job.variables);
    return bytes;
}

static void fill(struct tensors *tensors, const float *const *values, const void *rest,
                 size_t rest_bytes)
{
    const struct layout *layout = &tensors->layout;
    for (uint32_t i = 0; i < tensors->chunk_count; i++) {
        const struct chunk *chunk = &layout->chunks[tensors->numbers[i]];
        size_t at = (chunk->offset - layout->variables[chunk->variable].offset) * sizeof(float);
        size_t size = chunk->count * sizeof(float);
        bool is_rest = chunk->variable + 1 == layout->variable_count;
        memcpy(tensors_chunk(tensors, chunk, 0),
               (const uint8_t *)(is_rest ? rest : values[chunk->variable]) + at,
               is_rest ? min_u64(size, rest_bytes - at) : size);
    }
}

struct upload *upload_create(const Pb__Job *spec, uint32_t shard_count, const float *const *values,
                             const void *rest, size_t rest_bytes, struct error *error)
{
    size_t size = 0;
    uint8_t *job = pack_spec(spec, values, divide_up(rest_bytes, sizeof(float)), &size);
    struct upload *upload =
        job ? calloc(1, sizeof *upload + shard_count * sizeof *upload->parts) : NULL;
    error_format(error, "out of memory");
    while (upload && upload->count < shard_count) {
        struct part part = {.index = upload->count, .count = shard_count};
        struct tensors *tensors = tensors_create(part, job, size, UINT64_MAX, error);
        upload->parts[upload->count++].tensors = tensors;
        if (tensors) {
            fill(tensors, values, rest, rest_bytes);
        } else {
            upload_free(upload);
            upload = NULL;
        }
    }
    free(job);
    return upload;
}

void upload_free(struct upload *upload)
{
    for (uint32_t i = 0; upload && i < upload->count; i++)
        tensors_destroy(upload->parts[i].tensors);
    free(upload);
}

void uploader_begin(struct uploader *uploader, struct upload *upload, struct point point,
                    bool parting)
{
    upload->parting = parting;
    upload->point = point;
    uploader->current = upload;
    uploader->failure.text[0] = '\0';
    uploader->due = uploader->controls->config->host->needs_poll = true;
}

void uploader_poll(struct uploader *uploader)
{
    bool over = true;
    for (uint32_t i = 0; uploader->current && i < uploader->current->count; i++) {
        const struct control *shard = controls_shard(uploader->controls, i);
        bool answered = uploader->current->parts[i].answered;
        if (!shard->remote.channel && !answered)
            error_format(&uploader->failure, "%s was lost", shard->remote.address.text);
        else if (uploader->due && !answered)
            channel_wake(shard->remote.channel);
        over &= answered || !shard->remote.channel;
    }
    uploader->due = false;
    if (over && uploader->current) {
        upload_free(uploader->current);
        uploader->current = NULL;
        uploader->controls->config->host->progressed = true;
    }
}

void uploader_send(struct uploader *uploader, const struct remote *shard)
{
    struct upload_part *part = uploader->current ? &uploader->current->parts[shard->index] : NULL;
    if (!part || part->sent > part->tensors->chunk_count)
        return;
    if (part->sent++ == 0)
        piece_announce(part->tensors, uploader->current->point, uploader->current->parting,
                       shard->channel);
    else
        piece_send(part->tensors, part->sent - 2, 1, shard->channel, &part->gather);
}

/* A shard that refuses still reads to the end, and only then answers. */
void uploader_receive(struct uploader *uploader, const struct remote *shard,
                      const Pb__Uploaded *answer)
{
    struct upload_part *part = uploader->current ? &uploader->current->parts[shard->index] : NULL;
    if (!part || part->sent <= part->tensors->chunk_count)
        return;
    channel_spill(shard->channel);
    part->answered = true;
    if (*answer->failure)
        error_format(&uploader->failure, "%s: %s", shard->address.text, answer->failure);
}

void uploader_forget(struct uploader *uploader)
{
    if (uploader->current)
        error_format(&uploader->failure, "a shard was lost");
    upload_free(uploader->current);
    uploader->current = NULL;
}
