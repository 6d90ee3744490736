#include "psd/depositor.h"

#include <inttypes.h>
#include <stdlib.h>

#include "psd/courier.h"

/* One block is read while the one before it leaves. */
struct depositor {
    struct courier courier;
    struct deposit_order order;
    uint32_t file; /* that is being sent, or NO_FILE */
    struct block block;
};

static struct depositor *depositor_of(struct courier *courier)
{
    return CONTAINER_OF(courier, struct depositor, courier);
}

static void offer(struct courier *courier)
{
    const struct deposit_order *order = &depositor_of(courier)->order;
    struct bundle_room room;
    Pb__Deposit *deposit = bundle_message(&order->bundle, order->name, &room);
    deposit->spare = order->spare;
    channel_send(courier->channel, &deposit->base);
}

static int receive(struct courier *courier, const struct frame *frame, struct error *error)
{
    struct depositor *self = depositor_of(courier);
    const Pb__Lack *lack = frame->header;
    if (frame->type != MESSAGE_LACK || self->file != NO_FILE ||
        lack->file > self->order.bundle.chain.count)
        return frame_unexpected(frame, error);
    if (lack->none) {
        courier_finish(courier);
        return 0;
    }
    self->file = lack->file;
    self->block.offset = 0;
    courier_work(courier);
    return 0;
}

static int read_block(struct courier *courier, struct error *error)
{
    struct depositor *self = depositor_of(courier);
    return bundle_read(&self->order.bundle, self->order.folder.path, self->file, &self->block,
                       error);
}

static void on_read(struct courier *courier)
{
    if (courier->channel)
        channel_wake(courier->channel);
}

static void send_block(struct courier *courier)
{
    struct depositor *self = depositor_of(courier);
    struct block *block = &self->block;
    if (self->file == NO_FILE)
        return;
    Pb__Block message = PB__BLOCK__INIT;
    message.checksum = block->checksum;
    message.zeros = block->zeros ? (uint32_t)block->size : 0;
    channel_send_copy(courier->channel, &message.base, block->bytes, block->size - message.zeros);
    block->offset += block->size;
    if (block->offset < bundle_file_bytes(&self->order.bundle, self->file))
        courier_work(courier);
    else
        self->file = NO_FILE;
}

static void remind(struct courier *courier)
{
    const struct deposit_order *order = &depositor_of(courier)->order;
    log_info(order->log, "waiting for %s to store its copy of the checkpoint of step %" PRIu64,
             order->address, order->bundle.part.point.step);
}

static void on_ended(struct courier *courier, const char *failure)
{
    struct depositor *self = depositor_of(courier);
    self->order.done(self->order.context, failure);
    free(self);
}

int depositor_start(const struct deposit_order *order, struct error *error)
{
    static const struct courier_hooks hooks = {offer,   receive, send_block,       read_block,
                                               on_read, remind,  .ended = on_ended};
    struct address address;
    if (address_parse(&address, order->address, error) < 0)
        return -1;
    struct depositor *self = malloc(sizeof *self);
    struct channel *channel = self ? net_dial(order->net, &address, -1) : NULL;
    if (!channel) {
        free(self);
        return error_set(error, "out of memory");
    }
    self->courier = (struct courier){&hooks, order->net, .timeout_ms = order->timeout_ms};
    self->order = *order;
    self->file = NO_FILE;
    courier_dial(&self->courier, channel, order->secret);
    return 0;
}
