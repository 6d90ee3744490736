#include "psd/psrun/will.h"

#include <stdio.h>

#include "psd/psrun/note.h"

static json_t *write_will(const struct chief *chief)
{
    const struct deal *deal = &chief->deal;
    json_t *tasks = json_array(), *shards = json_array(), *exited = json_array();
    for (const struct task *task = deal->tasks; task < deal->tasks + deal->task_count; task++)
        json_array_append_new(tasks, json_pack("[osib]", note_text(task->host), task->address,
                                               task->door_port, task->lost));
    for (int i = 0; i < deal->shard_count; i++)
        json_array_append_new(shards, json_pack("[iib]", deal->shards[i].task, deal->shards[i].port,
                                                deal->shards[i].lost));
    for (int rank = 0; rank < deal->worker_count; rank++)
        json_array_append_new(exited, json_integer(chief->has_exited[rank]));
    return json_pack("{si so so so si si si so si sb sb sb}", "chief", deal->chief, "tasks", tasks,
                     "shards", shards, "exited", exited, "hosts", deal->host_count, "copies",
                     deal->copies, "status", chief->status, "cause", note_text(chief->cause.text),
                     "failed", chief->failed_workers, "fatal", chief->fatal, "interrupted",
                     chief->interrupted, "fixed", chief->roll.fixed);
}

/* The will goes first, so that no task is an heir without one. */
void will_send(struct chief *chief)
{
    const struct deal *deal = &chief->deal;
    int heir = chief->broken ? -1 : deal_heir(deal);
    char door[ADDRESS_BYTES] = "";
    if (heir >= 0)
        place_join_address(door, deal->tasks[heir].address, (unsigned)deal->tasks[heir].door_port);
    chief->will_is_stale = false;
    EACH_TASK(caller, chief) {
        if (caller->task == heir)
            note_send(caller->channel, "will", "{so}", "will", write_will(chief));
        if (caller->heir != heir)
            note_send(caller->channel, "heir", "{si ss}", "task", heir, "door", door);
        caller->heir = heir;
    }
}

static bool read_deal(struct deal *deal, json_t *tasks, json_t *shards)
{
    int lost;
    for (int i = 0; i < deal->task_count; i++) {
        struct task *task = &deal->tasks[i];
        const char *host, *address;
        if (json_unpack(json_array_get(tasks, (size_t)i), "[ssib]", &host, &address,
                        &task->door_port, &lost) < 0)
            return false;
        snprintf(task->host, sizeof task->host, "%s", host);
        snprintf(task->address, sizeof task->address, "%s", address);
        task->lost = lost;
    }
    deal->shard_count = (int)min_u64(json_array_size(shards), MAX_SHARDS);
    for (int i = 0; i < deal->shard_count; i++) {
        if (json_unpack(json_array_get(shards, (size_t)i), "[iib]", &deal->shards[i].task,
                        &deal->shards[i].port, &lost) < 0 ||
            deal->shards[i].task < 0 || deal->shards[i].task >= deal->task_count)
            return false;
        deal->shards[i].lost = lost;
    }
    return deal->shard_count > 0;
}

bool will_read(struct chief *chief, json_t *will, int *testator)
{
    struct deal *deal = &chief->deal;
    json_t *tasks, *shards, *exited;
    const char *cause;
    int fatal, interrupted, fixed;
    if (json_unpack(will, "{si so so so si si si ss si sb sb sb}", "chief", testator, "tasks",
                    &tasks, "shards", &shards, "exited", &exited, "hosts", &deal->host_count,
                    "copies", &deal->copies, "status", &chief->status, "cause", &cause, "failed",
                    &chief->failed_workers, "fatal", &fatal, "interrupted", &interrupted, "fixed",
                    &fixed) < 0)
        return false;
    error_format(&chief->cause, "%s", cause);
    chief->fatal = fatal;
    chief->interrupted = interrupted;
    chief->roll.fixed = fixed;
    for (int rank = 0; rank < deal->worker_count; rank++) {
        chief->has_exited[rank] = json_integer_value(json_array_get(exited, (size_t)rank));
        chief->live_workers += !chief->has_exited[rank];
    }
    return *testator >= 0 && *testator < deal->task_count && read_deal(deal, tasks, shards);
}
