#include "psd/psrun/uplink.h"

#include "psd/psrun/awake.h"
#include "psd/psrun/seat.h"

#define REDIAL_MS 200
#define DOOR_MS 5000

void uplink_close(struct uplink *uplink)
{
    if (uplink->channel)
        channel_close(uplink->channel);
    uplink->channel = NULL;
}

void uplink_tell(struct uplink *uplink, json_t *note)
{
    if (!uplink->told)
        uplink->told = json_array();
    json_array_append(uplink->told, note);
    note_pass(uplink_channel(uplink), note);
}

static void greet(void *owner)
{
    struct uplink *uplink = owner;
    const struct place *place = uplink->place;
    char mark[TRUST_TEXT_BYTES];
    trust_mark(&place->trust, mark);
    uplink->connected = true;
    uplink->seeking = false;
    note_send(uplink->channel, "hello", "{ss si si so ss so si si ss}", "version", PSD_VERSION,
              "task", place->task, "tasks", place->tasks, "host", note_text(place->host), "address",
              place->address, "door", note_text(place->doors[uplink->door].host), "cpus",
              seat_cpu_mark(), "gpus", seat_gpu_mark(), "mark", mark);
    for (size_t i = 0; i < json_array_size(uplink->told); i++)
        note_pass(uplink->channel, json_incref(json_array_get(uplink->told, i)));
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct uplink *uplink = owner;
    return note_receive(uplink->handlers, uplink->owner, frame, error);
}

static void remind(struct uplink *uplink)
{
    const struct place *place = uplink->place;
    uplink->reminded_ms = awake_ms();
    log_line(&uplink->settings->log, uplink->obstacle_is_secret ? LOG_WARNING : LOG_INFO,
             "task %d on %s waits for task %d at %s", place->task, place->host, uplink->chief,
             uplink->obstacle.text);
}

static void note_obstacle(struct uplink *uplink, enum loss loss, const char *reason)
{
    const struct address *door = &uplink->place->doors[uplink->door];
    bool is_secret = loss == LOSS_SECRET || loss == LOSS_REJECTED;
    bool was_secret = uplink->obstacle_is_secret;
    if (!is_secret && (uplink->door > 0 || was_secret))
        return;
    struct error why;
    error_format(&why, "%s", is_secret ? "another job, or another --secret-file" : reason);
    if (loss == LOSS_SECRET)
        secret_advise(&uplink->place->trust.held, door, door, false, &why);
    error_format(&uplink->obstacle, "%s: %s", door->text, why.text);
    uplink->obstacle_is_secret = is_secret;
}

static void turn_to_heir(struct uplink *uplink, const char *reason)
{
    error_format(&uplink->succession, "%s", reason);
    uplink->chief = uplink->heir;
    uplink->heir = -1;
    uplink->place->doors[0] = uplink->heir_door;
    uplink->place->door_count = 1;
    uplink->door = 0;
    uplink->seeking = true;
    uplink->began_ms = uplink->heard_ms = 0;
    uplink->obstacle_is_secret = false;
    *uplink->obstacle.text = '\0';
}

static void lose_chief(struct uplink *uplink, const char *reason)
{
    const struct log *log = &uplink->settings->log;
    int task = uplink->place->task;
    if (uplink->heir < 0) {
        log_error(log, "task %d has lost task %d (%s); stopping", task, uplink->chief, reason);
        uplink->lost(uplink->owner, reason);
        return;
    }
    log_line(log, uplink->heir == task ? LOG_WARNING : LOG_DEBUG,
             "task %d has lost task %d (%s); task %d leads from now on", task, uplink->chief,
             reason, uplink->heir);
    turn_to_heir(uplink, reason);
}

static void lose(void *owner, enum loss loss, const char *reason)
{
    struct uplink *uplink = owner;
    uplink->channel = NULL;
    if (!uplink->seeking) {
        lose_chief(uplink, reason);
        return;
    }
    note_obstacle(uplink, loss, reason);
    uplink->door = (uplink->door + 1) % uplink->place->door_count;
    uplink->dial_ms = awake_ms() + (uplink->door == 0 ? REDIAL_MS : 0);
}

static void dial(struct uplink *uplink)
{
    static const struct channel_handler handler = {
        .opened = greet, .receive = receive, .lost = lose};
    const struct address *door = &uplink->place->doors[uplink->door];
    uplink->dial_ms = awake_ms();
    uplink->channel = net_dial(uplink->net, door, -1);
    if (uplink->channel)
        channel_start(uplink->channel, SIDE_CLIENT,
                      trust_door_key(&uplink->place->trust, door->port), &handler, uplink);
}

static void give_up(struct uplink *uplink)
{
    const struct place *place = uplink->place;
    const struct log *log = &uplink->settings->log;
    if (uplink->connected)
        log_error(log,
                  "task %d on %s has lost its leader (%s), and cannot reach task %d at %s "
                  "either; stopping",
                  place->task, place->host, uplink->succession.text, uplink->chief,
                  uplink->obstacle.text);
    else
        log_error(log, "task %d on %s cannot reach task 0 at %s%s", place->task, place->host,
                  uplink->obstacle.text,
                  uplink->obstacle_is_secret ? "" : "; the hosts need TCP between them");
    uplink->seeking = false;
    uplink->lost(uplink->owner, uplink->obstacle.text);
}

static void seek_chief(struct uplink *uplink)
{
    if (!uplink->began_ms)
        uplink->began_ms = uplink->reminded_ms = awake_ms();
    uint64_t limit_ms = uplink->connected ? settings_regroup_ms(uplink->settings)
                                          : settings_start_ms(uplink->settings);
    bool late = awake_ms() - uplink->began_ms >= limit_ms;
    if (uplink->channel && (late || awake_ms() >= uplink->dial_ms + DOOR_MS)) {
        uplink_close(uplink);
        lose(uplink, LOSS_BROKEN, "no answer");
    }
    if (late) {
        give_up(uplink);
        return;
    }
    /* A secret needs a person, who should hear soon. At first the door may be another job's. */
    bool urgent = uplink->obstacle_is_secret && uplink->reminded_ms == uplink->began_ms;
    if (*uplink->obstacle.text && awake_ms() - uplink->reminded_ms >= (urgent ? 1000 : REMINDER_MS))
        remind(uplink);
    if (!uplink->channel && awake_ms() >= uplink->dial_ms)
        dial(uplink);
}

void uplink_tick(struct uplink *uplink)
{
    uint64_t limit_ms = settings_silence_ms(uplink->settings);
    if (uplink->seeking) {
        seek_chief(uplink);
    } else if (uplink->channel &&
               awake_silence_ms(uplink->channel, &uplink->heard_ms) >= limit_ms) {
        struct error reason;
        error_format(&reason, "silent for %g s", (double)limit_ms / 1000);
        uplink_close(uplink);
        lose(uplink, LOSS_BROKEN, reason.text);
    }
}
