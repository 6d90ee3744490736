#include "psd/depository.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/job_name.h"
#include "psd/courier.h"

/* One block is written while the next arrives. */
struct deposit {
    struct courier courier;
    struct depository *depository;
    LIST_ENTRY(deposit) link;
    char name[MAX_JOB_NAME_BYTES + 1], peer[ADDRESS_BYTES];
    struct intake intake;
    bool has_turn, begun;
    struct block block;
};

static struct deposit *deposit_of(struct courier *courier)
{
    return CONTAINER_OF(courier, struct deposit, courier);
}

static int receive(struct courier *courier, const struct frame *frame, struct error *error)
{
    struct block *block = &deposit_of(courier)->block;
    if (frame->type != MESSAGE_BLOCK || !deposit_of(courier)->has_turn)
        return frame_unexpected(frame, error);
    const Pb__Block *message = frame->header;
    block->checksum = message->checksum;
    block->zeros = frame->payload_size == 0;
    block->size = block->zeros ? message->zeros : frame->payload_size;
    if (!block->zeros)
        memcpy(block->bytes, frame->payload, block->size);
    courier_work(courier);
    return 0;
}

static int store(struct courier *courier, struct error *error)
{
    struct deposit *self = deposit_of(courier);
    return self->begun ? intake_write(&self->intake, &self->block, error)
                       : intake_begin(&self->intake, error);
}

static void ask(struct courier *courier)
{
    struct deposit *self = deposit_of(courier);
    const struct intake *intake = &self->intake;
    self->begun = true;
    Pb__Lack lack = PB__LACK__INIT;
    lack.none = intake->wanted == NO_FILE;
    lack.file = lack.none ? 0 : intake->wanted;
    if (lack.none)
        self->depository->stored(self->depository, self->name, &intake->stored);
    if (courier->channel && intake->offset == 0)
        channel_send(courier->channel, &lack.base);
}

static void clean_up(struct courier *courier)
{
    intake_end(&deposit_of(courier)->intake);
}

/* A writer first clears away what it takes for leftovers, as checkpoint_clear() says. */
static bool must_wait(const struct deposit *self)
{
    struct part own = self->intake.bundle.part;
    for (const struct deposit *older = self; (older = LIST_NEXT(older, link));) {
        struct part other = older->intake.bundle.part;
        if (strcmp(older->name, self->name) == 0 &&
            (own.index % other.count == other.index || other.index % own.count == own.index))
            return true;
    }
    return false;
}

static void give_turns(struct depository *depository)
{
    for (struct deposit *at = LIST_FIRST(&depository->open); at; at = LIST_NEXT(at, link)) {
        if (!at->has_turn && at->courier.channel && !must_wait(at)) {
            at->has_turn = true;
            courier_work(&at->courier);
        }
    }
}

static void on_ended(struct courier *courier, const char *failure)
{
    struct deposit *self = deposit_of(courier);
    struct depository *depository = self->depository;
    struct part part = self->intake.bundle.part;
    /* The other shard hangs up, which then cannot cost it the last answer. */
    if (!self->begun || self->intake.wanted != NO_FILE)
        log_warning(depository->place->log,
                    "cannot keep a copy of part %u of the checkpoint of step %" PRIu64
                    " for %s: %s",
                    part.index, part.point.step, self->peer, failure);
    depository->pruned(depository, &self->intake.pruned);
    LIST_REMOVE(self, link);
    free(self);
    give_turns(depository);
}

void depository_admit(struct depository *depository, struct channel *channel,
                      const Pb__Deposit *deposit)
{
    static const struct courier_hooks hooks = {
        .receive = receive, .work = store, .worked = ask, .clean_up = clean_up, .ended = on_ended};
    struct error error = {"psd is out of memory"};
    struct deposit *self = calloc(1, sizeof *self);
    if (!self || bundle_from(&self->intake.bundle, deposit, &error) < 0) {
        channel_refuse(channel, false, "%s", error.text);
        free(self);
        return;
    }
    snprintf(self->name, sizeof self->name, "%s", deposit->job);
    snprintf(self->peer, sizeof self->peer, "%s", channel->peer);
    self->courier = (struct courier){&hooks, depository->net, .timeout_ms = depository->timeout_ms};
    self->depository = depository;
    self->intake.place = depository->place;
    self->intake.name = self->name;
    self->intake.sweeping = &depository->sweeping;
    LIST_INSERT_HEAD(&depository->open, self, link);
    courier_adopt(&self->courier, channel);
    give_turns(depository);
}
