/* What psrun's tasks say to each other: a JSON object in a Launch frame, whose "say" is its kind.
 * Each task's agent talks to the chief, which lives in task 0 until that is lost.
 *
 *   agent                                          chief
 *   hello: who and where it is              ->
 *                                           <-     plan: its shards, and which secret they use
 *   ready: their ports                      ->
 *                                           <-     start: all addresses, and its workers
 *                                           <-     heir: the task to turn to, if the chief is lost
 *                                           <-     will: for the heir, after every change
 *   exited: a worker, and its status        ->
 *   fault: a status, perhaps a fatal one    ->
 *   abandon: a shard that keeps failing     ->
 *   interrupt: it has got a signal          ->
 *                                           <-     retire: psctl stops the shards; start none again
 *                                           <-     dismiss: end this worker
 *                                           <-     idle: the shards have no worker any more
 *                                           <-     stop: a signal for its workers
 *                                           <-     save: no worker is left; checkpoint this job
 *   saved                                   ->
 *                                           <-     end: stop the shards
 *   done                                    ->
 *                                           <-     verdict: the status of the job
 *
 * Both ends send heartbeats, and take silence for a loss. An agent that turns to the heir says
 * hello again, and then repeats each exited, fault, abandon and interrupt. No task exits before the
 * verdict, because mpirun kills all others when one fails. */
#pragma once

#include <jansson.h>

#include "proto/channel.h"

/* The fields are given as for json_pack(). */
json_t *note_make(const char *say, const char *format, ...);

/* Takes the reference. `channel` may be NULL. */
void note_pass(struct channel *channel, json_t *note);

#define note_send(channel, ...) note_pass(channel, note_make(__VA_ARGS__))

/* `channel` may be NULL. */
void note_send_heartbeat(struct channel *channel);

/* For "o" in a format: any text, even if it is no UTF-8. */
json_t *note_text(const char *text);

struct note_handler {
    const char *say;
    bool (*handle)(void *owner, json_t *note); /* false for a note that makes no sense */
};

/* A channel's `receive`, by a table that ends with {0}. It ignores heartbeats. */
int note_receive(const struct note_handler *handlers, void *owner, const struct frame *frame,
                 struct error *error);
