#include "psd/courier.h"

/* The ends may have different timeouts. */
#define TICK_MS (MIN_TIMEOUT_MS / 4)

/* Syncing a large file takes long, but a disk that takes longer than this has hung. */
#define LONGEST_STANDSTILL_MS 600000

/* ---- The end */

static void on_closed(uv_handle_t *handle)
{
    struct courier *courier = CONTAINER_OF(handle, struct courier, tick);
    struct net *net = courier->net;
    courier->hooks->ended(courier, courier->failure.text[0] ? courier->failure.text : NULL);
    net_leave(net);
}

static void clean_up(uv_work_t *request)
{
    struct courier *courier = CONTAINER_OF(request, struct courier, request);
    courier->hooks->clean_up(courier);
}

static void close_tick(uv_work_t *request, int status UNUSED)
{
    uv_close((uv_handle_t *)&CONTAINER_OF(request, struct courier, request)->tick, on_closed);
}

static void end(struct courier *courier)
{
    courier->channel = NULL;
    uv_timer_stop(&courier->tick);
    if (courier->works)
        return;
    if (courier->hooks->clean_up)
        uv_queue_work(&courier->net->loop, &courier->request, clean_up, close_tick);
    else
        close_tick(&courier->request, 0);
}

void courier_finish(struct courier *courier)
{
    channel_close(courier->channel);
    end(courier);
}

static void on_lost(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct courier *courier = owner;
    error_format(&courier->failure, "%s", *reason ? reason : "it gave no reason");
    end(courier);
}

void courier_fail(struct courier *courier, const char *reason)
{
    channel_refuse(courier->channel, false, "%s", reason);
    on_lost(courier, LOSS_BROKEN, reason);
}

/* ---- Work */

static void run_work(uv_work_t *request)
{
    struct courier *courier = CONTAINER_OF(request, struct courier, request);
    courier->work_failed = courier->hooks->work(courier, &courier->work_failure) < 0;
}

static void on_worked(uv_work_t *request, int status UNUSED)
{
    struct courier *courier = CONTAINER_OF(request, struct courier, request);
    courier->works = false;
    courier->still_ms = 0;
    if (!courier->work_failed)
        courier->hooks->worked(courier);
    if (!courier->channel)
        end(courier);
    else if (courier->work_failed)
        courier_fail(courier, courier->work_failure.text);
    else
        channel_resume(courier->channel);
    net_leave(courier->net);
}

void courier_work(struct courier *courier)
{
    courier->works = true;
    uv_queue_work(&courier->net->loop, &courier->request, run_work, on_worked);
}

/* ---- The connection */

static void on_tick(uv_timer_t *timer)
{
    struct courier *courier = CONTAINER_OF(timer, struct courier, tick);
    struct channel *channel = courier->channel;
    struct error reason = {""};
    courier->still_ms += TICK_MS;
    if (channel_count_silence(channel, TICK_MS, channel->paused) >= courier->timeout_ms)
        error_format(&reason, "it was silent for %g s", courier->timeout_ms / 1000.0);
    else if (courier->still_ms >= LONGEST_STANDSTILL_MS)
        error_format(&reason, "a disk has stood still for %d s", LONGEST_STANDSTILL_MS / 1000);
    if (reason.text[0])
        courier_fail(courier, reason.text);
    else if (channel->handshake.awaited == HANDSHAKE_DONE && channel_is_drained(channel))
        channel_send(channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    if (!reason.text[0] && courier->hooks->stalled && courier->still_ms % REMINDER_MS == 0)
        courier->hooks->stalled(courier);
    net_leave(courier->net);
}

static void on_opened(void *owner)
{
    struct courier *courier = owner;
    if (courier->hooks->opened)
        courier->hooks->opened(courier);
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct courier *courier = owner;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (courier->works)
        return FRAME_LATER;
    courier->still_ms = 0;
    return courier->hooks->receive(courier, frame, error);
}

static void on_drained(void *owner)
{
    struct courier *courier = owner;
    if (courier->hooks->drained && !courier->works)
        courier->hooks->drained(courier);
}

static const struct channel_handler handler = {
    .opened = on_opened, .receive = receive, .drained = on_drained, .lost = on_lost};

static void begin(struct courier *courier, struct channel *channel)
{
    courier->channel = channel;
    uv_timer_init(&courier->net->loop, &courier->tick);
    uv_timer_start(&courier->tick, on_tick, TICK_MS, TICK_MS);
}

void courier_dial(struct courier *courier, struct channel *channel, struct secret *secret)
{
    begin(courier, channel);
    channel_start(channel, SIDE_CLIENT, secret, &handler, courier);
}

void courier_adopt(struct courier *courier, struct channel *channel)
{
    begin(courier, channel);
    channel_adopt(channel, &handler, courier);
}
