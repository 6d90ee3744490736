#include "psd/psrun/probe.h"

#include "psd/psrun/awake.h"
#include "psd/psrun/note.h"

#define MAX_REPORT_BYTES (16 * MIB)

void probe_close(struct probe *probe)
{
    if (probe->channel)
        channel_close(probe->channel);
    probe->channel = NULL;
    probe->asking = false;
}

static void ask(struct probe *probe)
{
    Pb__Status status = PB__STATUS__INIT;
    status.follows = true;
    channel_send(probe->channel, probe->job ? &status.base : &((Pb__Jobs)PB__JOBS__INIT).base);
}

static void introduce(void *owner)
{
    struct probe *probe = owner;
    Pb__Open open = PB__OPEN__INIT;
    open.name = "psrun";
    open.job = probe->job ? (char *)probe->job : "";
    channel_send(probe->channel, &open.base);
    probe->introduced = true;
    ask(probe);
}

void probe_send_heartbeat(struct probe *probe)
{
    note_send_heartbeat(probe->introduced ? probe->channel : NULL);
}

static int receive(void *owner, const struct frame *frame, struct error *error UNUSED)
{
    struct probe *probe = owner;
    if (frame->type != MESSAGE_REPORT)
        return 0;
    struct scratch scratch = {0};
    void *answer = scratch_unpack(
        &scratch, probe->job ? &pb__shard_report__descriptor : &pb__job_reports__descriptor,
        frame->payload, frame->payload_size, MAX_REPORT_BYTES);
    const Pb__JobReports *list = answer;
    probe->asking = false;
    if (!probe->stays)
        probe_close(probe);
    if (answer && probe->job)
        probe->answered(probe, &(Pb__ShardReport *){answer}, 1);
    else if (answer)
        probe->answered(probe, list->jobs, list->n_jobs);
    scratch_free(&scratch);
    return 0;
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct probe *probe = owner;
    probe->channel = NULL;
    probe->asking = false;
    probe->refused = true;
    error_format(&probe->failure, "%s", reason);
}

bool probe_is_open(struct probe *probe)
{
    if (probe->asking && awake_silence_ms(probe->channel, &probe->heard_ms) >= probe->patience_ms)
        probe_close(probe);
    return probe->asking;
}

static void dial(struct probe *probe, const struct probe_target *shard)
{
    static const struct channel_handler handler = {
        .opened = introduce, .receive = receive, .lost = lose};
    struct secret *secret = shard->secret;
    struct address parsed;
    if (address_parse(&parsed, shard->address, &probe->failure) < 0)
        return;
    if (secret && secret->doubted)
        secret_refresh(secret);
    probe->introduced = false;
    probe->channel = net_dial(shard->net, &parsed, -1);
    if (probe->channel)
        channel_start(probe->channel, SIDE_CLIENT, secret, &handler, probe);
}

void probe_ask(struct probe *probe, const struct probe_target *shard)
{
    if (probe_is_open(probe))
        return;
    error_format(&probe->failure, "no answer");
    probe->refused = false;
    probe->heard_ms = awake_ms();
    probe->patience_ms = settings_silence_ms(shard->settings);
    if (probe->channel)
        ask(probe);
    else
        dial(probe, shard);
    probe->asking = probe->channel;
}
