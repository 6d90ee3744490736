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
    Pb__Survey survey = PB__SURVEY__INIT;
    survey.with_jobs = !probe->surveyed;
    if (probe->lost)
        survey.lost = (char *)probe->lost;
    channel_send(probe->channel, probe->job ? &status.base : &survey.base);
}

static void introduce(void *owner)
{
    struct probe *probe = owner;
    probe->remote.channel = probe->channel;
    if (probe->job)
        remote_open(&probe->remote, "psrun", probe->job, false);
    probe->introduced = true;
    ask(probe);
}

void probe_send_heartbeat(struct probe *probe)
{
    note_send_heartbeat(probe->introduced ? probe->channel : NULL);
}

static void dial(struct probe *probe);

static int follow_route(struct probe *probe, const struct frame *frame, struct error *error)
{
    Pb__Charter *route = route_read(frame, probe->channel->peer, error);
    if (!route)
        return -1;
    struct post before = probe->remote.post;
    bool owned = remote_follow(&probe->remote, route, 0);
    message_free(route);
    if (post_equal(before, probe->remote.post))
        return 0;
    probe_close(probe);
    if (owned)
        dial(probe);
    return 0;
}

static const ProtobufCMessageDescriptor *kind_of_answer(const struct probe *probe)
{
    if (probe->surveyed)
        return &pb__set_report__descriptor;
    return probe->job ? &pb__shard_report__descriptor : &pb__job_reports__descriptor;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct probe *probe = owner;
    if (frame->type == MESSAGE_ROUTE && probe->job)
        return follow_route(probe, frame, error);
    if (frame->type != MESSAGE_REPORT)
        return 0;
    struct scratch scratch = {0};
    void *answer = scratch_unpack(&scratch, kind_of_answer(probe), frame->payload,
                                  frame->payload_size, MAX_REPORT_BYTES);
    const Pb__JobReports *list = answer;
    probe->asking = false;
    if (!probe->stays)
        probe_close(probe);
    if (answer && probe->surveyed) {
        probe->surveyed(probe, answer);
    } else if (answer && probe->job) {
        probe->answered(probe, &(Pb__ShardReport *){answer}, 1);
    } else if (answer) {
        probe->in_set = list->set && list->set->charter && !list->set->charter->asleep;
        probe->answered(probe, list->jobs, list->n_jobs);
    }
    scratch_free(&scratch);
    return 0;
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct probe *probe = owner;
    probe->channel = NULL;
    probe->asking = false;
    probe->failed = probe->refused = true;
    error_format(&probe->failure, "%s", reason);
}

bool probe_is_open(struct probe *probe)
{
    if (probe->asking && awake_silence_ms(probe->channel, &probe->heard_ms) >= probe->patience_ms) {
        probe_close(probe);
        probe->failed = true;
    }
    return probe->asking;
}

static void dial(struct probe *probe)
{
    static const struct channel_handler handler = {
        .opened = introduce, .receive = receive, .lost = lose};
    struct secret *secret = probe->target.secret;
    if (secret && secret->doubted)
        secret_refresh(secret);
    probe->introduced = false;
    probe->channel = net_dial(probe->target.net, &probe->remote.address, -1);
    probe->asking = probe->channel;
    probe->heard_ms = awake_ms();
    if (probe->channel)
        channel_start(probe->channel, SIDE_CLIENT, secret, &handler, probe);
}

void probe_ask(struct probe *probe, const struct probe_target *shard)
{
    if (probe_is_open(probe))
        return;
    error_format(&probe->failure, "no answer");
    probe->failed = probe->refused = false;
    probe->heard_ms = awake_ms();
    probe->patience_ms = settings_silence_ms(shard->settings);
    probe->asking = probe->channel;
    if (probe->channel) {
        ask(probe);
        return;
    }
    probe->target = *shard;
    probe->remote.post = (struct post){0};
    if (address_parse(&probe->remote.address, shard->address, &probe->failure) == 0)
        dial(probe);
}
