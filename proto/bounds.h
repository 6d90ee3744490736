/* The limits of the protocol. Each is checked before anything of that size is allocated. */
#pragma once

#include <stdint.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

#define MAX_SHARDS 1024
#define MAX_MEMBERS 128 /* of a set whose shards know each other */
#define MAX_JOBS 4096   /* that one shard knows by name */
#define MAX_LANES 64
#define MAX_WORKERS 4096
#define MAX_VARIABLES 1000000
#define MAX_GROUPS 65536
#define MAX_SETTINGS 256
#define MAX_NAME_BYTES 255
#define MAX_RANK 8
#define MAX_ELEMENTS ((uint64_t)1 << 38) /* in a job: 1 TiB of values */
#define MAX_SAMPLES ((uint64_t)1 << 31)  /* in one token */
#define MAX_COUNTER ((uint64_t)1 << 62)  /* steps, positions and generations stay below it */

#define MAX_HANDSHAKE_BYTES 1024
#define MAX_HEADER_BYTES (64 * KIB)
#define MAX_JOB_BYTES (64 * MIB) /* of a packed Job, and of any other control payload */
#define MAX_CHUNK_BYTES (512 * KIB)
#define MAX_FRAME_CHUNKS 256
#define MAX_OPEN_PIECES 65536                       /* of one worker's collectives, on one lane */
#define MAX_BACKLOG_BYTES (MAX_JOB_BYTES + 4 * MIB) /* unsent, on one connection */

#define HANDSHAKE_TIMEOUT_MS 10000
#define REMINDER_MS 5000 /* how often a wait says what it waits for */
#define MIN_TIMEOUT_MS 100
#define LONG_TRIP_US 500 /* from here on, round trips are worth saving */

/* How often each end of a control connection speaks. */
static inline uint32_t heartbeat_ms(uint32_t timeout_ms)
{
    return timeout_ms < 4000 ? timeout_ms / 4 : 1000;
}

/* How long a data connection may be silent. A peer that has gone altogether is found by its control
 * connection first. */
static inline uint64_t data_timeout_ms(uint32_t timeout_ms)
{
    return timeout_ms + 2 * (uint64_t)heartbeat_ms(timeout_ms);
}
