#include "psd/psctl/console.h"

#include <stdlib.h>
#include <string.h>

#include "proto/piece.h"

#define TICK_MS ROLL_TICK_MS
#define MAX_REPORT_BYTES (16 * MIB)

#define MOMENT_MS 200     /* in which a shard says what it has to say */
#define TAKE_OVER_MS 1500 /* of a member that was killed */
#define PATIENCE_MS 10000 /* with a set in which nothing is seen to change */

static void begin_roll(struct console *console)
{
    for (uint32_t i = 0; i < console->listed_count; i++)
        roll_list(&console->roll, console->listed[i].text);
}

static Pb__Placement *find_placement(const struct console *console)
{
    return console->roll.charter ? charter_job(console->roll.charter, console->job) : NULL;
}

static bool is_stale(const struct terminal *terminal, const Pb__Placement *placement)
{
    struct post post = terminal->remote.post;
    return placement && (post.placement != placement->id || post.part >= placement->n_parts ||
                         post.owner != placement->parts[post.part]->owner);
}

bool console_is_behind(const struct console *console)
{
    const Pb__Placement *placement = find_placement(console);
    for (uint32_t i = 0; i < console->shards.count; i++) {
        if (is_stale(&console->terminals[i], placement))
            return true;
    }
    return false;
}

/* ---- One connection */

/* The advice depends on whether the first shard agrees, which may become known later. */
static void advise(struct console *console)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        struct terminal *terminal = &console->terminals[i];
        if (terminal->other_secret && console->secret)
            shard_set_advise(&console->shards, &terminal->remote, console->secret, &terminal->loss);
    }
}

static void lose(void *owner, enum loss loss, const char *reason)
{
    struct terminal *terminal = owner;
    terminal->exited = loss == LOSS_REFUSED && strcmp(reason, EXIT_REASON) == 0;
    terminal->closed = loss == LOSS_REFUSED && strcmp(reason, CLOSED_REASON) == 0;
    terminal->rejected = loss == LOSS_REJECTED;
    terminal->remote.channel = NULL;
    terminal->report = NULL;
    terminal->list = NULL;
    terminal->expected = terminal->lists = false;
    terminal->other_secret = loss == LOSS_SECRET;
    error_format(&terminal->loss, "%s", reason);
    advise(terminal->console);
    terminal->refused = loss == LOSS_REFUSED && !terminal->remote.welcomed;
    if (terminal->refused)
        begin_roll(terminal->console);
}

static void introduce(void *owner)
{
    struct terminal *terminal = owner;
    char name[80];
    struct error whole;
    net_process_name(name, sizeof name);
    error_format(&whole, "psctl on %s", name);
    remote_open(&terminal->remote, whole.text, terminal->console->job, false);
}

static int keep_state(struct terminal *terminal, const struct frame *frame, struct error *error)
{
    uint8_t *packed = malloc(pb__state__get_packed_size(frame->header) + 1);
    terminal->state =
        !packed ? NULL
                : scratch_unpack(&terminal->state_scratch, &pb__state__descriptor, packed,
                                 pb__state__pack(frame->header, packed), MAX_REPORT_BYTES);
    free(packed);
    spec_free(&terminal->job);
    if (!terminal->state)
        return error_set(error, "out of memory for its state");
    return frame->payload_size == 0
               ? 0
               : spec_unpack(&terminal->job, frame->payload, frame->payload_size, error);
}

static int receive_answer(struct terminal *terminal, const struct frame *frame, struct error *error)
{
    struct console *console = terminal->console;
    if (frame->type == MESSAGE_REPORT && terminal->lists) {
        terminal->lists = false;
        terminal->list = scratch_unpack(&terminal->list_scratch, &pb__job_reports__descriptor,
                                        frame->payload, frame->payload_size, MAX_REPORT_BYTES);
        return terminal->list ? 0 : error_set(error, "it sent a malformed list of jobs");
    }
    terminal->expected = false;
    if (frame->type == MESSAGE_WELCOME) {
        struct error wrong;
        if (shard_set_welcome(&console->shards, &terminal->remote, frame->header, &wrong) < 0)
            console->wrong_set = wrong;
        advise(console);
        return 0;
    }
    if (frame->type == MESSAGE_STATE)
        return keep_state(terminal, frame, error);
    if (frame->type != MESSAGE_REPORT)
        return frame_unexpected(frame, error);
    terminal->report = scratch_unpack(&terminal->scratch, &pb__shard_report__descriptor,
                                      frame->payload, frame->payload_size, MAX_REPORT_BYTES);
    return terminal->report ? 0 : error_set(error, "it sent a malformed report");
}

static int receive_records(struct terminal *terminal, const struct frame *frame,
                           struct error *error)
{
    struct console *console = terminal->console;
    const Pb__Records *records = frame->header;
    if (records_check(terminal->tensors->job.spec, frame, error) < 0)
        return -1;
    struct row_block block = {records->table, records->count, records->floats,
                              .records = frame->payload};
    terminal->sends_rows = true;
    if (!console->row_failure.text[0] &&
        sorter_add(console->rows, &block, &console->row_failure) == 0)
        channel_send(terminal->remote.channel, &((Pb__More)PB__MORE__INIT).base);
    return 0;
}

static int receive_fetched(struct terminal *terminal, const struct frame *frame,
                           struct error *error)
{
    struct tensors *tensors = terminal->tensors;
    if (!tensors || tensors->part.point.job)
        return frame_unexpected(frame, error);
    if (frame->type == MESSAGE_CONTENTS)
        return terminal->fetched_chunks ? frame_unexpected(frame, error)
                                        : piece_expect(&terminal->tensors, frame, error);
    if (frame->type == MESSAGE_PIECE)
        return piece_store(tensors, terminal->fetched_chunks++, frame, error);
    if (frame->type == MESSAGE_RECORDS)
        return receive_records(terminal, frame, error);
    const Pb__Fetched *fetched = frame->header;
    tensors->part.point = point_from(fetched->point);
    error_format(&terminal->fetch_failure, "%s", fetched->failure);
    if (!*fetched->failure &&
        (terminal->fetched_chunks != tensors->chunk_count || !tensors->part.point.job))
        return error_set(error, "it sent only part of its values");
    return 0;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct terminal *terminal = owner;
    struct console *console = terminal->console;
    if (frame->type == MESSAGE_HEARTBEAT) {
        const Pb__Heartbeat *heartbeat = frame->header;
        if (*heartbeat->awaited)
            error_format(&console->awaited, "%s", heartbeat->awaited);
        terminal->unstored = heartbeat->unstored;
        if (heartbeat->unstored)
            error_format(&console->held_up, "%s waits for %s", terminal->remote.address.text,
                         heartbeat->awaited);
        return 0;
    }
    if (frame->type == MESSAGE_ROUTE) {
        Pb__Charter *route = route_read(frame, terminal->remote.channel->peer, error);
        int result = route ? 0 : -1;
        roll_note(&console->roll, route, false);
        return result;
    }
    if (frame->type == MESSAGE_END) {
        shard_set_send(&console->shards, &terminal->remote, frame->header);
        return 0;
    }
    if (frame->type == MESSAGE_CONTENTS || frame->type == MESSAGE_PIECE ||
        frame->type == MESSAGE_RECORDS || frame->type == MESSAGE_FETCHED)
        return receive_fetched(terminal, frame, error);
    if (shard_set_is_whole(&console->shards) && !console->wrong_set.text[0] &&
        shard_set_relay(&console->shards, &terminal->remote, frame))
        return 0;
    return terminal->expected ? receive_answer(terminal, frame, error)
                              : frame_unexpected(frame, error);
}

static void check_terminal(struct terminal *terminal, uint64_t ticks)
{
    struct remote *remote = &terminal->remote;
    struct console *console = terminal->console;
    uint32_t limit_ms = remote->welcomed
                            ? (uint32_t)max_u64(GREETING_TIMEOUT_MS, remote->timeout_ms)
                            : roll_patience_ms(&console->roll, remote->post.owner);
    /* A set that cannot change places no job, and only the roll tells why. */
    if (!remote->welcomed && remote->channel->handshake.awaited == HANDSHAKE_DONE &&
        (terminal->open_ms += TICK_MS) == MOMENT_MS)
        begin_roll(console);
    /* The owner may be about to say that it has exited. */
    if (is_stale(terminal, find_placement(console)) &&
        (terminal->stale_ms += TICK_MS) >= MOMENT_MS) {
        channel_lose(remote->channel, LOSS_BROKEN, MOVED_REASON);
        return;
    }
    if (remote->channel->dialling && ticks % (REMINDER_MS / TICK_MS) == 0)
        log_info(terminal->console->log, "waiting for %s: %s", remote->address.text,
                 remote->channel->dialling);
    if (channel_count_silence(remote->channel, TICK_MS, false) >= limit_ms) {
        struct error reason;
        error_format(&reason, "no answer in %g s", limit_ms / 1000.0);
        channel_lose(remote->channel, LOSS_BROKEN, reason.text);
    } else if (remote->welcomed && ticks % (heartbeat_ms(remote->timeout_ms) / TICK_MS) == 0) {
        channel_send(remote->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    }
}

/* ---- Waits */

static void on_tick(uv_timer_t *timer)
{
    struct console *console = CONTAINER_OF(timer, struct console, tick);
    console->ticks++;
    roll_tick(&console->roll);
    for (uint32_t i = 0; i < console->shards.count; i++) {
        if (console->terminals[i].remote.channel)
            check_terminal(&console->terminals[i], console->ticks);
    }
    net_leave(&console->net);
    uv_stop(timer->loop); /* or the loop would go on to block */
}

void console_wait(struct console *console, const char *what)
{
    uint64_t period = REMINDER_MS / TICK_MS, before = console->ticks / period;
    net_leave(&console->net);
    uv_run(&console->net.loop, UV_RUN_ONCE);
    if (console->ticks / period == before || !what)
        return;
    log_info(console->log, "waiting for %s%s%s", what,
             console->awaited.text[0] ? "; the job waits for " : "", console->awaited.text);
    console->awaited.text[0] = '\0';
}

struct errand {
    uv_work_t request;
    void (*work)(void *);
    void *argument;
    bool done;
};

static void run_errand(uv_work_t *request)
{
    struct errand *errand = CONTAINER_OF(request, struct errand, request);
    errand->work(errand->argument);
}

static void end_errand(uv_work_t *request, int status UNUSED)
{
    CONTAINER_OF(request, struct errand, request)->done = true;
}

void console_await_work(struct console *console, void (*work)(void *), void *argument,
                        const char *what)
{
    struct errand errand = {.work = work, .argument = argument};
    uv_queue_work(&console->net.loop, &errand.request, run_errand, end_errand);
    while (!errand.done)
        console_wait(console, what);
}

static void await_answers(struct console *console)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = &console->terminals[i];
        while (terminal->expected)
            console_wait(console, terminal->remote.welcomed ? terminal->remote.address.text : NULL);
    }
}

void console_tell(struct console *console, const ProtobufCMessage *message)
{
    shard_set_send(&console->shards, NULL, message);
}

void console_ask(struct console *console, const ProtobufCMessage *message)
{
    for (uint32_t i = 0; i < console->shards.count; i++)
        console->terminals[i].expected = console->terminals[i].remote.channel != NULL;
    console_tell(console, message);
    await_answers(console);
}

void terminal_survey(struct terminal *terminal, bool with_list)
{
    terminal->expected = true;
    terminal->lists = with_list;
    if (with_list)
        channel_send(terminal->remote.channel, &((Pb__Jobs)PB__JOBS__INIT).base);
    channel_send(terminal->remote.channel, &((Pb__Status)PB__STATUS__INIT).base);
}

void console_survey(struct console *console)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        if (console->terminals[i].remote.channel)
            terminal_survey(&console->terminals[i], true);
    }
    await_answers(console);
}

/* ---- Checks */

int console_check_set(const struct console *console, struct error *error)
{
    const char *trouble = roll_trouble(&console->roll);
    return trouble ? error_set(error, "the set waits for %s", trouble) : 0;
}

static bool is_vacant(const struct terminal *terminal)
{
    return terminal->remote.post.set && !terminal->remote.post.owner;
}

int console_check(const struct console *console, struct error *error)
{
    if (console_lacks_placement(console))
        return console_check_set(console, error) < 0
                   ? -1
                   : error_set(error, "the set has not placed the job yet, for which each of its "
                                      "members must answer or be given up; try again");
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = &console->terminals[i];
        if (terminal->remote.channel)
            continue;
        if (is_vacant(terminal))
            return error_set(error, "%s", terminal->loss.text);
        return console_check_set(console, error) < 0
                   ? -1
                   : error_set(error, "cannot reach %s: %s", terminal->remote.address.text,
                               terminal->loss.text);
    }
    return 0;
}

uint32_t console_count_shards(const struct console *console,
                              bool (*counts)(const struct terminal *))
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = &console->terminals[i];
        uint64_t owner = terminal->remote.post.owner;
        bool first = !counts || counts(terminal);
        for (const struct terminal *other = console->terminals; owner && other < terminal; other++)
            first &= other->remote.post.owner != owner || (counts && !counts(other));
        count += first;
    }
    return count;
}

int console_check_lasting(const struct console *console, struct error *error)
{
    if (console_lacks_placement(console))
        return 0;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = &console->terminals[i];
        if (terminal->rejected)
            return error_set(error, "cannot reach %s: %s", terminal->remote.address.text,
                             terminal->loss.text);
    }
    return console->wrong_set.text[0] ? error_set(error, "%s", console->wrong_set.text) : 0;
}

/* ---- Finding the job */

static void free_terminals(struct console *console)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        struct terminal *terminal = &console->terminals[i];
        if (terminal->remote.channel)
            channel_close(terminal->remote.channel);
        scratch_free(&terminal->scratch);
        scratch_free(&terminal->list_scratch);
        scratch_free(&terminal->state_scratch);
        spec_free(&terminal->job);
        tensors_destroy(terminal->tensors);
    }
    shard_set_free(&console->shards);
    free(console->terminals);
    console->shards = (struct shard_set){0};
    console->terminals = NULL;
    console->wrong_set.text[0] = '\0';
}

/* `addresses` may be NULL. */
static int replace_terminals(struct console *console, const struct address *addresses,
                             uint32_t count, struct error *error)
{
    free_terminals(console);
    console->terminals = calloc(count, sizeof *console->terminals);
    if (!console->terminals || !shard_set_init(&console->shards, count))
        return error_set(error, "out of memory");
    for (uint32_t i = 0; i < count; i++) {
        struct terminal *terminal = &console->terminals[i];
        console->shards.listed[i] = &terminal->remote;
        terminal->console = console;
        if (addresses)
            terminal->remote.address = addresses[i];
    }
    return 0;
}

static int follow(struct console *console, Pb__Placement *placement, struct error *error)
{
    Pb__Charter route = *console->roll.charter;
    route.n_jobs = 1;
    route.jobs = &placement;
    if (replace_terminals(console, NULL, (uint32_t)placement->n_parts, error) < 0)
        return -1;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        struct terminal *terminal = &console->terminals[i];
        if (!remote_follow(&terminal->remote, &route, i))
            holders_describe_vacancy(placement->parts[i], &terminal->loss);
    }
    return 0;
}

static uint32_t count_connected(const struct console *console)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < console->shards.count; i++)
        count += console->terminals[i].remote.channel != NULL;
    return count;
}

static bool is_set_gone(const struct console *console)
{
    return !count_connected(console) && !roll_any_member(&console->roll) &&
           !roll_is_expecting(&console->roll);
}

static int regroup(struct console *console, struct error *error)
{
    Pb__Placement *placement = find_placement(console);
    const struct informant *member = roll_any_member(&console->roll);
    bool spent = console->spent;
    console->spent = false;
    if (placement && (spent || console_is_behind(console)))
        return follow(console, placement, error);
    if (!placement && member && (spent || count_connected(console) < console->shards.count))
        return replace_terminals(console, &member->address, 1, error);
    if (!console->roll.charter || !(spent || is_set_gone(console)))
        return 0;
    roll_forget(&console->roll); /* whatever starts in its place is another */
    return replace_terminals(console, console->listed, console->listed_count, error);
}

int console_dial(struct console *console, struct error *error)
{
    static const struct channel_handler handler = {
        .opened = introduce, .receive = receive, .lost = lose};
    if (console->secret && console->secret->doubted)
        secret_refresh(console->secret);
    if (regroup(console, error) < 0)
        return -1;
    for (uint32_t i = 0; i < console->shards.count; i++) {
        struct terminal *terminal = &console->terminals[i];
        if (terminal->remote.channel || is_vacant(terminal))
            continue;
        terminal->expected = true;
        terminal->other_secret = terminal->refused = false;
        terminal->open_ms = 0;
        terminal->remote.welcomed = false;
        terminal->remote.channel = net_dial(&console->net, &terminal->remote.address, -1);
        if (!terminal->remote.channel)
            return error_set(error, "out of memory");
        channel_start(terminal->remote.channel, SIDE_CLIENT, console->secret, &handler, terminal);
    }
    return 0;
}

static bool is_greeting(const struct console *console)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        const struct terminal *terminal = &console->terminals[i];
        if (terminal->expected ||
            (terminal->refused && !console->roll.charter && roll_is_expecting(&console->roll)))
            return true;
    }
    return false;
}

int console_connect(struct console *console, struct error *error)
{
    do {
        if (console_dial(console, error) < 0)
            return -1;
        uint64_t until_ms = console->roll.now_ms + TAKE_OVER_MS;
        while (is_greeting(console) && !console_is_behind(console) &&
               !(console_lacks_placement(console) &&
                 (roll_trouble(&console->roll) || console->roll.now_ms >= until_ms)))
            console_wait(console, NULL);
    } while (console_is_behind(console));
    return console->wrong_set.text[0] && !console_lacks_placement(console)
               ? error_set(error, "%s", console->wrong_set.text)
               : 0;
}

/* Whether nothing but the operator brings the job within reach. */
static bool is_hopeless(const struct console *console)
{
    if (!console->roll.charter || roll_trouble(&console->roll))
        return true;
    if (console_is_behind(console))
        return false;
    for (uint32_t i = 0; i < console->shards.count && !console_lacks_placement(console); i++) {
        const struct terminal *terminal = &console->terminals[i];
        if (is_vacant(terminal) || terminal->rejected || terminal->other_secret)
            return true;
    }
    return is_set_gone(console);
}

static void pause_a_moment(struct console *console, const char *what)
{
    uint64_t until_ms = console->roll.now_ms + MOMENT_MS;
    while (console->roll.now_ms < until_ms && !console_is_behind(console))
        console_wait(console, what);
}

int console_settle(struct console *console, bool briefly, struct error *error)
{
    const struct roll *roll = &console->roll;
    uint64_t until_ms = roll->now_ms + (briefly ? TAKE_OVER_MS : PATIENCE_MS);
    while (console_connect(console, error) == 0) {
        struct error what;
        if (console_check(console, &what) == 0 || is_hopeless(console))
            return 0;
        const Pb__Member *silent = roll_find_silent(roll);
        if (silent && !briefly)
            until_ms = roll->now_ms + PATIENCE_MS;
        if (roll->now_ms >= until_ms || (silent && briefly))
            return 0;
        if (silent)
            error_format(&what, "%s to answer, or for its set to give it up", silent->address);
        else
            error_prepend(&what, "the set");
        pause_a_moment(console, what.text);
    }
    return -1;
}

bool console_should_retry(struct console *console)
{
    bool behind = console_is_behind(console);
    bool disturbed = behind || console->early || count_connected(console) < console->shards.count;
    console->early = false;
    if (behind || !console->retry_until_ms)
        console->retry_until_ms = console->roll.now_ms + PATIENCE_MS;
    if (!disturbed || console->irreversible || is_hopeless(console) ||
        console->roll.now_ms >= console->retry_until_ms)
        return false;
    pause_a_moment(console, "the job to go on");
    console->spent = true;
    return true;
}

void console_call_roll(struct console *console)
{
    if (!console->roll.charter)
        begin_roll(console);
    while (roll_is_expecting(&console->roll))
        console_wait(console, NULL);
}

/* ---- Its life */

int console_init(struct console *console, const struct address *addresses, uint32_t count,
                 struct error *error)
{
    if (net_init(&console->net, error) < 0)
        return -1;
    uv_timer_init(&console->net.loop, &console->tick);
    uv_timer_start(&console->tick, on_tick, TICK_MS, TICK_MS);
    console->listed = addresses;
    console->listed_count = count;
    console->roll.net = &console->net;
    console->roll.secret = console->secret;
    return replace_terminals(console, addresses, count, error);
}

void console_close(struct console *console)
{
    if (!console->tick.loop)
        return;
    free_terminals(console);
    net_stop(&console->net);
    net_free(&console->net);
    roll_free(&console->roll);
    sorter_destroy(console->rows);
}
