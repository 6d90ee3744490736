/* The kinds of frame. A kind's number is on the wire, so it never changes. */
#pragma once

#include "proto/bounds.h"
#include "proto/psd.pb-c.h"

#define PROTOCOL_VERSION 2

/* The Refusal with which a shard that exits in good order closes its connections. */
#define EXIT_REASON "psd has exited"

/* The same for the connections of one job, where the shard goes on. */
#define CLOSED_REASON "psd has closed this job"
/* The same where the job goes on from other shards of the set. */
#define MOVED_REASON "the job has moved"

/* For a shard that refuses new rows. */
#define FULL_ADVICE                                                                                \
    "Raise its --max-memory, give it a --table-dir with room, add shards, or set a table's "       \
    "max_rows"
/* For a client that a Route has sent, or that needs one. */
#define STRANGER_REASON "the psd there is not in the set yet"

/* number, name, message, largest payload. The busiest come first. */
#define MESSAGE_LIST(X)                                                                            \
    X(4, WORK, work, MAX_CHUNK_BYTES)                                                              \
    X(5, VALUES, values, MAX_CHUNK_BYTES)                                                          \
    X(48, CONTRIBUTION, contribution, MAX_CHUNK_BYTES)                                             \
    X(49, OUTCOME, outcome, MAX_CHUNK_BYTES)                                                       \
    X(54, LOOKUP, lookup, MAX_CHUNK_BYTES)                                                         \
    X(55, ROWS, rows, MAX_CHUNK_BYTES)                                                             \
    X(56, ROW_PUSH, row_push, MAX_CHUNK_BYTES)                                                     \
    X(6, ASK, ask, 0)                                                                              \
    X(7, TOKEN, token, 0)                                                                          \
    X(8, HEARTBEAT, heartbeat, 0)                                                                  \
    X(1, HELLO, hello, 0)                                                                          \
    X(2, PROOF, proof, 0)                                                                          \
    X(3, REFUSAL, refusal, 0)                                                                      \
    X(59, FILLER, filler, 0)                                                                       \
    X(9, OPEN, open, 0)                                                                            \
    X(10, WELCOME, welcome, 0)                                                                     \
    X(11, LINK, link, 0)                                                                           \
    X(120, RDMA, rdma, 0)                                                                          \
    X(12, LINKED, linked, 0)                                                                       \
    X(13, CLAIM, claim, 0)                                                                         \
    X(14, LEAD, lead, 0)                                                                           \
    X(15, RELEASE, release, 0)                                                                     \
    X(16, QUERY, query, 0)                                                                         \
    X(17, STATE, state, MAX_JOB_BYTES)                                                             \
    X(18, RESET, reset, MAX_JOB_BYTES)                                                             \
    X(19, FETCH, fetch, 0)                                                                         \
    X(20, PIECE, piece, 3 * MAX_CHUNK_BYTES)                                                       \
    X(21, FETCHED, fetched, 0)                                                                     \
    X(22, ATTACH, attach, 0)                                                                       \
    X(23, ATTACHED, attached, 0)                                                                   \
    X(24, ENLIST, enlist, 0)                                                                       \
    X(25, ENLISTED, enlisted, 0)                                                                   \
    X(26, LAST, last, 0)                                                                           \
    X(27, LEAVE, leave, 0)                                                                         \
    X(28, LEFT, left, 0)                                                                           \
    X(29, ROSTER, roster, 0)                                                                       \
    X(30, EVICTED, evicted, 0)                                                                     \
    X(31, END, end, 0)                                                                             \
    X(32, WANT, want, 0)                                                                           \
    X(33, BARRIER, barrier, 0)                                                                     \
    X(34, SAVED, saved, 0)                                                                         \
    X(35, SETTLED, settled, 0)                                                                     \
    X(36, STATUS, status, 0)                                                                       \
    X(37, REPORT, report, 4 * MIB)                                                                 \
    X(38, STOP, stop, 0)                                                                           \
    X(39, FLUSHED, flushed, 0)                                                                     \
    X(40, GET, get, 0)                                                                             \
    X(41, GOT, got, 2 * MAX_CHUNK_BYTES)                                                           \
    X(42, PUT, put, 3 * MAX_CHUNK_BYTES)                                                           \
    X(43, BROKEN, broken, 0)                                                                       \
    X(44, STORED, stored, 0)                                                                       \
    X(45, EVICT, evict, 0)                                                                         \
    X(46, SLICES, slices, MAX_JOB_BYTES)                                                           \
    X(47, JOBS, jobs, 0)                                                                           \
    X(50, GONE, gone, 0)                                                                           \
    X(51, DISCORD, discord, 0)                                                                     \
    X(52, CONTENTS, contents, MAX_JOB_BYTES)                                                       \
    X(53, UPLOADED, uploaded, 0)                                                                   \
    X(60, LAUNCH, launch, MIB)                                                                     \
    X(61, RECORDS, records, MAX_CHUNK_BYTES)                                                       \
    X(62, MORE, more, 0)                                                                           \
    X(80, COPY, copy, 4 * MAX_CHUNK_BYTES)                                                         \
    X(81, KEPT, kept, 0)                                                                           \
    X(82, COPY_ROWS, copy_rows, MAX_CHUNK_BYTES)                                                   \
    X(83, COPY_QUEUE, copy_queue, 4 * MIB)                                                         \
    X(84, FEED, feed, MAX_JOB_BYTES)                                                               \
    X(85, FED, fed, 0)                                                                             \
    X(86, BEAT, beat, MAX_JOB_BYTES)                                                               \
    X(87, FOUND, found, 0)                                                                         \
    X(88, ROUTE, route, 0)                                                                         \
    X(89, SURVEY, survey, 0)                                                                       \
    X(90, DEPOSIT, deposit, 0)                                                                     \
    X(91, LACK, lack, 0)                                                                           \
    X(92, BLOCK, block, MIB)

enum message_type {
#define X(number, NAME, name, payload) MESSAGE_##NAME = (number),
    MESSAGE_LIST(X)
#undef X
};

struct message_kind {
    enum message_type type;
    const ProtobufCMessageDescriptor *descriptor;
    size_t max_payload_bytes;
};

/* Each returns NULL if there is no such kind. */
const struct message_kind *message_kind_of_type(unsigned type);
const struct message_kind *message_kind_of(const ProtobufCMessage *message);

/* A deep copy of any message, for message_free(). NULL when out of memory. */
void *message_clone(const ProtobufCMessage *message);
void message_free(void *message); /* which may be NULL */
