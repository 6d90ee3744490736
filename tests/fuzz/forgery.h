/* Frames that a fuzzer makes up, for a job that runs in the simulation. Its input is a seed and a
 * list of moves. A header's fields are filled from the schema, mostly with small numbers and with
 * the job's own, so that a frame gets past the first checks. */
#pragma once

#include "tests/sim/sim.h"

#define MAX_PAYLOAD_BYTES 4096

struct input {
    const uint8_t *bytes;
    size_t size;
    unsigned events; /* that its moves have cost */
};

/* 0 once it is used up. */
uint8_t input_take(struct input *input);

/* Begins the seed that the input names. */
void forgery_begin(struct input *input);

/* Lets as many events pass as the input says. Returns whether it has another move. */
bool forgery_wait(struct input *input);

/* A message as an insider would make it; and one with a field changed, at any depth. */
ProtobufCMessage *forgery_make(struct input *input, const ProtobufCMessageDescriptor *type);
void forgery_change(struct input *input, ProtobufCMessage *message);

/* The job that runs or an upload of it, or a relative of that. Returns its size. */
size_t forgery_pack_job(struct input *input, uint8_t *to, bool upload);

/* An `insider` knows the job's id and stamp, and may say what only a worker or an operator may. */
void forgery_send(struct input *input, struct channel *channel, bool insider);

/* Makes a frame appear on one of the process's connections, or damages one that is on its way. */
void forgery_strike(struct input *input, struct process *process);

/* One of the simulation's own. */
void forgery_fault(uint8_t kind);

/* A job that is checked runs to its end. Any other only goes on for a while. */
void forgery_end(void);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
