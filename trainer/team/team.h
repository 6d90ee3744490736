/* A team is the devices that act as one worker: each has a thread, an instance of the model and its
 * input, and they share one update. One thread creates and drives it, and is its first device's. */
#pragma once

#include "trainer/task/settings.h"
#include "trainer/team/devices.h"
#include "trainer/team/feed.h"

struct player {
    struct team *team;
    int index;
    struct instance *instance;
    struct feed *feeds[2]; /* by enum data_split; NULL where there is nothing to read */
    struct probe *forward, *backward;
    struct feed_probes input;
    struct score score;
    struct error *error; /* for the hooks */
};

struct team {
    const struct task *task;
    struct device *const *devices;
    int first_device; /* its number among the worker's */
    lw_trace *trace;  /* may be NULL */
    int size, batch_size;
    int decoders; /* threads of each loader of photographs */
    struct job_setting settings[SETTINGS_COUNT];
    struct update *update;
    struct crew *crew;
    struct player players[UPDATE_MAX_DEVICES];

    /* What the players are working on. */
    lw_token token;
    int part, parts;
};

/* Does all slow preparation for team `index` of devices->teams. Close it after a failure too. */
int team_open(struct team *team, const struct task *task, const struct devices *devices, int index,
              lw_trace *trace, struct error *error);
void team_close(struct team *team);

/* `host` is as for update_join(). */
int team_join(struct team *team, const struct team *host, struct error *error);

/* Divides the token's samples among the devices, and trains on them. A device may still be in its
 * backward pass when this returns. */
int team_train(struct team *team, const lw_token *token, struct score *score, struct error *error);

/* Scores the current values on one of `parts` shares of the test set, which between them count each
 * image once. It is cut short, with an error, by a request to stop. */
int team_evaluate(struct team *team, int part, int parts, struct score *score, struct error *error);

/* The time that a device has waited for that input, on average. */
int64_t team_input_wait_ns(const struct team *team, enum data_split split);

void score_add(struct score *sum, const struct score *score);
