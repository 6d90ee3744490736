/* One shard of the parameter server, with its table of jobs, as a state machine without I/O.
 * Connections, time and finished disk work go in; frames and requests to its host come out. The
 * same code runs in psd, embedded in a worker, and in the simulation.
 *
 * Everything here is called on one thread, which also serves the control connections. Each lane may
 * have a thread of its own. */
#pragma once

#include "psd/job/env.h"

#define DEFAULT_TIMEOUT_MS 20000
#define DEFAULT_STEP_TIMEOUT_MS 600000

struct shard;

struct shard *shard_create(const struct shard_config *config, uint64_t now_ms);

/* The lanes' threads still run, and no save is under way. */
void shard_destroy(struct shard *shard);

/* Before the first connection: a file of the job of that name, with its packed Job. Fits
 * checkpoint_scan(). */
void shard_found(void *owner, const char *name, struct part part, const void *spec, size_t size);

/* The files of the job with that id have been pruned. */
void shard_forget(struct shard *shard, uint64_t id);

void shard_accept(struct shard *shard, struct channel *channel);

/* Due every shard_tick_ms(). */
void shard_tick(struct shard *shard, uint64_t now_ms);
uint32_t shard_tick_ms(const struct shard *shard);

/* From within on_lane(), while that waits past a tick: queues heartbeats, and does nothing else. */
void shard_pulse(struct shard *shard);

void shard_poll(struct shard *shard);

/* `failure` is NULL on success. shard_loaded() takes the tensors. Its failure is `lasting` if the
 * file is damaged or gone, and not if only this read failed. */
void shard_saved(struct shard *shard, const char *name, const char *failure);
void shard_loaded(struct shard *shard, const char *name, struct tensors *tensors,
                  const char *failure, bool lasting);
void shard_read_rows(struct shard *shard, const char *name, struct row_reading *reading,
                     const char *failure, bool lasting);

void shard_passed_on(struct shard *shard, const char *name, const char *failure);

/* Returns a packed JobReports for the caller to free, or NULL when out of memory. It waits for the
 * lanes of each job. */
uint8_t *shard_report(struct shard *shard, size_t *size);

/* Drains and exits, if its set keeps copies and has other members. Otherwise, or if that comes to
 * nothing, it tries briefly for one more checkpoint of each job first. */
void shard_terminate(struct shard *shard);
bool shard_would_drain(const struct shard *shard);

/* Of all jobs. */
uint32_t shard_count_workers(const struct shard *shard);

/* As survey_find_weakness(). */
const char *shard_find_weakness(const struct shard *shard);

/* NULL if it knows no such job. */
struct job *shard_find(const struct shard *shard, const char *name);
