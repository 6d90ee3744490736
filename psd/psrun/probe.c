#include "psd/psrun/probe.h"

#define MAX_REPORT_BYTES (16 * MIB)

static void ask(void *owner)
{
    struct probe *probe = owner;
    Pb__Open open = PB__OPEN__INIT;
    open.name = "psrun";
    channel_send(probe->channel, &open.base);
    channel_send(probe->channel, &((Pb__Status)PB__STATUS__INIT).base);
}

static int receive(void *owner, const struct frame *frame, struct error *error UNUSED)
{
    struct probe *probe = owner;
    if (frame->type != MESSAGE_REPORT)
        return 0;
    struct scratch scratch = {0};
    const Pb__ShardReport *report =
        scratch_unpack(&scratch, &pb__shard_report__descriptor, frame->payload, frame->payload_size,
                       MAX_REPORT_BYTES);
    channel_close(probe->channel);
    probe->channel = NULL;
    if (report)
        probe->answered(probe, report);
    scratch_free(&scratch);
    return 0;
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct probe *probe = owner;
    probe->channel = NULL;
    error_format(&probe->failure, "%s", reason);
}

void probe_ask(struct probe *probe, struct net *net, const char *address,
               const struct secret *secret)
{
    static const struct channel_handler handler = {.opened = ask, .receive = receive, .lost = lose};
    struct address parsed;
    if (probe->channel || address_parse(&parsed, address, &probe->failure) < 0)
        return;
    error_format(&probe->failure, "no answer");
    probe->channel = net_dial(net, &parsed, -1);
    if (probe->channel)
        channel_start(probe->channel, SIDE_CLIENT, secret, &handler, probe);
}
