#include "proto/net/queue_pair.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <uv.h>

#include "proto/base/util.h"
#include "proto/bounds.h"
#include "proto/crypto.h"
#include "proto/net/verbs.h"
#include "proto/pages.h"

/* Eight hold the largest payload with its header. */
#define SLOT_BYTES (68 * KIB)
#define HEAD_BYTES 64 /* the tag, and zeros that align the rest */

/* A message with bytes needs a credit, which its receiver returns with any message once it has read
 * them. A receipt is a message that only returns credits, and needs none. Each returns at least
 * RECEIPT_CREDITS, so the peer never has more than SPARE_SLOTS of them to take. */
#define WINDOW_SLOTS 16
#define RECEIPT_CREDITS 4
#define SPARE_SLOTS (WINDOW_SLOTS / RECEIPT_CREDITS)
#define IN_SLOTS (WINDOW_SLOTS + SPARE_SLOTS)
#define SENDS (WINDOW_SLOTS + SPARE_SLOTS)
#define MEMORY_BYTES ((IN_SLOTS + WINDOW_SLOTS) * SLOT_BYTES)

/* The id of a receive is its slot. */
#define ID_OF_BYTES IN_SLOTS
#define ID_OF_RECEIPT (IN_SLOTS + 1)

#define ACK_TIMEOUT 18 /* 4.096 µs times 2 to this power: about a second for each try */
#define RETRIES 7
#define RNR_RETRIES 6 /* credits make them needless, and 7 would be without end */
#define RNR_TIMER 20  /* 10 ms */
#define SEQUENCE_MASK 0xffffff
#define KEEPALIVE_S 10

struct queue_pair {
    struct carrier carrier;
    struct verbs_port port;
    uint8_t *memory; /* the slots that receive, and then those that send */
    struct ibv_mr *region;
    struct ibv_comp_channel *news;
    struct ibv_cq *completions;
    struct ibv_qp *pair;
    uint32_t sequence;
    uint8_t tag[KEY_BYTES];

    struct arrival {
        uint32_t slot, start, end;
    } arrivals[WINDOW_SLOTS]; /* a ring */
    uint32_t first_arrival, arrival_count;
    uint32_t owed; /* credits */
    bool deaf;

    uint32_t next_slot, credits;
    uint32_t unfinished_slots, unfinished_receipts;
};

static struct queue_pair *pair_of(struct carrier *carrier)
{
    return CONTAINER_OF(carrier, struct queue_pair, carrier);
}

static void end_with(struct queue_pair *self, const char *reason)
{
    if (!self->carrier.failure)
        self->carrier.failure = reason;
}

static void update_flags(struct queue_pair *self)
{
    self->carrier.readable = self->arrival_count > 0 || self->carrier.failure;
    self->carrier.sending = self->unfinished_slots > 0;
}

static uint8_t *slot_at(const struct queue_pair *self, uint32_t slot)
{
    return self->memory + slot * SLOT_BYTES;
}

/* ---- Posting */

static void post_receive(struct queue_pair *self, uint32_t slot)
{
    struct ibv_sge range = {(uintptr_t)slot_at(self, slot), SLOT_BYTES, self->region->lkey};
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &range, .num_sge = 1}, *refused = NULL;
    if (ibv_post_recv(self->pair, &request, &refused) != 0)
        end_with(self, "the RDMA device takes no more requests");
}

static void post_send(struct queue_pair *self, uint64_t id, const uint8_t *slot, size_t size)
{
    struct ibv_sge range = {(uintptr_t)slot, (uint32_t)(HEAD_BYTES + size), self->region->lkey};
    struct ibv_send_wr request = {.wr_id = id,
                                  .sg_list = &range,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_SEND_WITH_IMM,
                                  .imm_data = htonl(self->owed)},
                       *refused = NULL;
    self->owed = 0;
    if (ibv_post_send(self->pair, &request, &refused) != 0)
        end_with(self, "the RDMA device takes no more requests");
}

/* The head of a slot never changes, so a receipt may borrow any. */
static void send_receipt(struct queue_pair *self)
{
    if (self->owed < RECEIPT_CREDITS || self->unfinished_receipts == SPARE_SLOTS ||
        self->carrier.failure)
        return;
    self->unfinished_receipts++;
    post_send(self, ID_OF_RECEIPT, slot_at(self, IN_SLOTS), 0);
}

/* ---- The stream */

/* A place in a list of ranges. */
struct cursor {
    const struct iovec *part;
    size_t offset;
};

static void copy(struct cursor *cursor, uint8_t *slot, size_t size, bool to_slot)
{
    while (size > 0) {
        size_t step = min_u64(size, cursor->part->iov_len - cursor->offset);
        uint8_t *range = (uint8_t *)cursor->part->iov_base + cursor->offset;
        memcpy(to_slot ? slot : range, to_slot ? range : slot, step);
        slot += step;
        size -= step;
        cursor->offset += step;
        if (cursor->offset == cursor->part->iov_len)
            *cursor = (struct cursor){cursor->part + 1, 0};
    }
}

static ssize_t write_bytes(struct carrier *carrier, struct spans bytes)
{
    struct queue_pair *self = pair_of(carrier);
    struct cursor cursor = {bytes.parts, 0};
    size_t written = 0, size = spans_size(bytes);
    while (written < size && self->credits > 0 && self->unfinished_slots < WINDOW_SLOTS &&
           !carrier->failure) {
        uint8_t *slot = slot_at(self, IN_SLOTS + self->next_slot);
        size_t filled = min_u64(size - written, SLOT_BYTES - HEAD_BYTES);
        copy(&cursor, slot + HEAD_BYTES, filled, true);
        self->next_slot = (self->next_slot + 1) % WINDOW_SLOTS;
        self->credits--;
        self->unfinished_slots++;
        post_send(self, ID_OF_BYTES, slot, filled);
        written += filled;
    }
    update_flags(self);
    return written > 0 ? (ssize_t)written : carrier->failure ? UV_EPIPE : UV_EAGAIN;
}

static void finish_arrival(struct queue_pair *self)
{
    post_receive(self, self->arrivals[self->first_arrival].slot);
    self->first_arrival = (self->first_arrival + 1) % WINDOW_SLOTS;
    self->arrival_count--;
    self->owed++;
    send_receipt(self);
}

static ssize_t read_bytes(struct carrier *carrier, struct spans room)
{
    struct queue_pair *self = pair_of(carrier);
    struct cursor cursor = {room.parts, 0};
    size_t taken = 0, wanted = spans_size(room);
    while (taken < wanted && self->arrival_count > 0) {
        struct arrival *arrival = &self->arrivals[self->first_arrival];
        size_t size = min_u64(wanted - taken, arrival->end - arrival->start);
        copy(&cursor, slot_at(self, arrival->slot) + arrival->start, size, false);
        arrival->start += (uint32_t)size;
        taken += size;
        if (arrival->start == arrival->end)
            finish_arrival(self);
    }
    update_flags(self);
    return taken > 0 ? (ssize_t)taken : carrier->failure ? UV_EPIPE : UV_EAGAIN;
}

/* ---- News */

static void take_message(struct queue_pair *self, const struct ibv_wc *done)
{
    uint32_t slot = (uint32_t)done->wr_id, credits = ntohl(done->imm_data);
    bool receipt = done->byte_len == HEAD_BYTES;
    if (done->opcode != IBV_WC_RECV || !(done->wc_flags & IBV_WC_WITH_IMM) ||
        done->byte_len < HEAD_BYTES || memcmp(slot_at(self, slot), self->tag, KEY_BYTES) != 0 ||
        credits > WINDOW_SLOTS - self->credits ||
        (!receipt && self->arrival_count == WINDOW_SLOTS)) {
        end_with(self, "an RDMA message came that is not of this connection");
        return;
    }
    self->credits += credits;
    if (receipt)
        post_receive(self, slot);
    else
        self->arrivals[(self->first_arrival + self->arrival_count++) % WINDOW_SLOTS] =
            (struct arrival){slot, HEAD_BYTES, done->byte_len};
}

static void take_completions(struct queue_pair *self)
{
    struct ibv_wc all[IN_SLOTS + SENDS];
    int count = ibv_poll_cq(self->completions, COUNT_OF(all), all);
    if (count < 0)
        end_with(self, "the RDMA device has failed");
    for (const struct ibv_wc *done = all; done - all < count && !self->carrier.failure; done++) {
        if (done->status == IBV_WC_RETRY_EXC_ERR)
            end_with(self, "its RDMA device does not answer");
        else if (done->status != IBV_WC_SUCCESS)
            end_with(self, verbs.ibv_wc_status_str(done->status));
        else if (done->wr_id == ID_OF_BYTES)
            self->unfinished_slots--;
        else if (done->wr_id == ID_OF_RECEIPT)
            self->unfinished_receipts--;
        else
            take_message(self, done);
    }
}

/* Nothing more is sent on the line, so whatever it has to read is its end. The peer closes it only
 * when its last message has arrived here. */
static bool has_line_ended(const struct queue_pair *self)
{
    return recv(self->carrier.line, &(char){0}, 1, MSG_DONTWAIT | MSG_PEEK) >= 0 || errno != EAGAIN;
}

static void take_news(struct carrier *carrier)
{
    struct queue_pair *self = pair_of(carrier);
    struct ibv_cq *completions = NULL;
    void *context = NULL;
    bool notified = verbs.ibv_get_cq_event(self->news, &completions, &context) == 0;
    if (!notified && errno != EAGAIN)
        end_with(self, "the RDMA device has failed");
    if (notified) {
        verbs.ibv_ack_cq_events(completions, 1);
        if (ibv_req_notify_cq(completions, 0) != 0)
            end_with(self, "the RDMA device has failed");
    }
    bool ended = !notified && has_line_ended(self);
    take_completions(self);
    if (ended)
        end_with(self, "the connection was closed");
    while (self->deaf && self->arrival_count > 0)
        finish_arrival(self);
    send_receipt(self);
    update_flags(self);
}

/* The last bytes may wait for a peer that is frozen, but not for one whose host is gone. */
static void stop_reading(struct carrier *carrier)
{
    struct queue_pair *self = pair_of(carrier);
    if (self->deaf)
        return;
    self->deaf = true;
    setsockopt(carrier->line, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_S}, sizeof(int));
    setsockopt(carrier->line, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEPALIVE_S}, sizeof(int));
    setsockopt(carrier->line, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    take_news(carrier);
}

/* ---- Making and ending */

static void destroy(struct carrier *carrier)
{
    struct queue_pair *self = pair_of(carrier);
    if (self->pair)
        verbs.ibv_destroy_qp(self->pair);
    if (self->completions)
        verbs.ibv_destroy_cq(self->completions);
    if (self->news)
        verbs.ibv_destroy_comp_channel(self->news);
    if (self->region)
        verbs.ibv_dereg_mr(self->region);
    pages_free(self->memory, MEMORY_BYTES);
    verbs_release(&self->port);
    explicit_bzero(self->tag, sizeof self->tag);
    free(self);
}

static int make_queues(struct queue_pair *self, struct error *error)
{
    struct ibv_context *context = self->port.domain->context;
    self->memory = pages_alloc(MEMORY_BYTES);
    if (!self->memory)
        return error_set(error, "out of memory");
    self->region =
        (verbs.ibv_reg_mr)(self->port.domain, self->memory, MEMORY_BYTES, IBV_ACCESS_LOCAL_WRITE);
    if (!self->region)
        return error_set(error,
                         "cannot register %zu KiB more with %s: %s; set `ulimit -l unlimited`",
                         (size_t)(MEMORY_BYTES / KIB), self->port.name, strerror(errno));
    self->news = verbs.ibv_create_comp_channel(context);
    if (self->news && fcntl(self->news->fd, F_SETFL, O_NONBLOCK) == 0) {
        self->carrier.news = self->news->fd;
        int vector = (int)(self->sequence % (uint32_t)context->num_comp_vectors);
        self->completions =
            verbs.ibv_create_cq(context, IN_SLOTS + SENDS, NULL, self->news, vector);
    }
    struct ibv_qp_init_attr kind = {
        .send_cq = self->completions,
        .recv_cq = self->completions,
        .cap = {.max_send_wr = SENDS,
                .max_recv_wr = IN_SLOTS,
                .max_send_sge = 1,
                .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    self->pair = self->completions ? verbs.ibv_create_qp(self->port.domain, &kind) : NULL;
    struct ibv_qp_attr first = {.qp_state = IBV_QPS_INIT, .port_num = self->port.number};
    int code = self->pair ? verbs.ibv_modify_qp(self->pair, &first,
                                                IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                                                    IBV_QP_ACCESS_FLAGS)
                          : errno;
    if (!self->pair || code != 0 || (code = ibv_req_notify_cq(self->completions, 0)) != 0)
        return error_set(error, "cannot make a queue pair on %s: %s", self->port.name,
                         strerror(code));
    for (uint32_t slot = 0; slot < IN_SLOTS; slot++)
        post_receive(self, slot);
    return 0;
}

static union ibv_gid address_of(int line)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } own = {0};
    union ibv_gid gid = {.raw = {[10] = 0xff, [11] = 0xff}};
    getsockname(line, &own.any, &(socklen_t){sizeof own});
    if (own.any.sa_family == AF_INET6)
        memcpy(gid.raw, &own.v6.sin6_addr, sizeof gid.raw);
    else
        memcpy(gid.raw + 12, &own.v4.sin_addr, sizeof own.v4.sin_addr);
    return gid;
}

static int check(const Pb__Rdma *theirs, struct error *error)
{
    if (theirs->gid.len != sizeof(union ibv_gid) || theirs->tag.len != KEY_BYTES ||
        theirs->mtu < IBV_MTU_256 || theirs->mtu > IBV_MTU_4096 || theirs->lid > UINT16_MAX)
        return error_set(error, "the other end named no RDMA address");
    return 0;
}

static int find_port(struct queue_pair *self, int line, const Pb__Rdma *theirs, struct error *error)
{
    struct verbs_port other = {0};
    if (theirs && check(theirs, error) < 0)
        return -1;
    if (theirs) {
        other.infiniband = theirs->infiniband;
        memcpy(&other.gid, theirs->gid.data, sizeof other.gid);
    }
    return verbs_find(&self->port, &(struct verbs_wish){address_of(line), theirs ? &other : NULL},
                      error);
}

struct carrier *queue_pair_create(int line, const Pb__Rdma *theirs, Pb__Rdma *ours,
                                  struct error *error)
{
    static const struct carrier_calls calls = {take_news, read_bytes, write_bytes, stop_reading,
                                               destroy};
    struct queue_pair *self = calloc(1, sizeof *self);
    uint8_t bits[KEY_BYTES];
    if (!self || !crypto_random(self->tag) || !crypto_random(bits)) {
        free(self);
        error_format(error, "out of memory, or of random numbers");
        return NULL;
    }
    self->carrier = (struct carrier){&calls, .line = -1};
    self->credits = WINDOW_SLOTS;
    memcpy(&self->sequence, bits, sizeof self->sequence);
    self->sequence &= SEQUENCE_MASK;
    if (find_port(self, line, theirs, error) < 0 || make_queues(self, error) < 0) {
        destroy(&self->carrier);
        return NULL;
    }
    pb__rdma__init(ours);
    ours->queue_pair = self->pair->qp_num;
    ours->sequence = self->sequence;
    ours->gid = (ProtobufCBinaryData){sizeof self->port.gid, self->port.gid.raw};
    ours->lid = self->port.lid;
    ours->mtu = self->port.mtu;
    ours->infiniband = self->port.infiniband;
    ours->tag = (ProtobufCBinaryData){sizeof self->tag, self->tag};
    return &self->carrier;
}

int queue_pair_connect(struct carrier *carrier, const Pb__Rdma *theirs, struct error *error)
{
    struct queue_pair *self = pair_of(carrier);
    if (check(theirs, error) < 0)
        return -1;
    for (uint32_t slot = IN_SLOTS; slot < IN_SLOTS + WINDOW_SLOTS; slot++)
        memcpy(slot_at(self, slot), theirs->tag.data, KEY_BYTES);
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)min_u64(theirs->mtu, self->port.mtu),
        .dest_qp_num = theirs->queue_pair,
        .rq_psn = theirs->sequence,
        .min_rnr_timer = RNR_TIMER,
        .ah_attr = {.grh = {.sgid_index = self->port.gid_index, .hop_limit = UINT8_MAX},
                    .dlid = (uint16_t)theirs->lid,
                    .port_num = self->port.number},
    };
    union ibv_gid *gid = memcpy(&receiving.ah_attr.grh.dgid, theirs->gid.data, sizeof *gid);
    receiving.ah_attr.is_global = !self->port.infiniband || theirs->lid == 0 ||
                                  gid->global.subnet_prefix != self->port.gid.global.subnet_prefix;
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS,
                                  .sq_psn = self->sequence,
                                  .timeout = ACK_TIMEOUT,
                                  .retry_cnt = RETRIES,
                                  .rnr_retry = RNR_RETRIES};
    int code =
        verbs.ibv_modify_qp(self->pair, &receiving,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (code == 0)
        code =
            verbs.ibv_modify_qp(self->pair, &sending,
                                IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    if (code != 0)
        return error_set(error,
                         "%s does not reach the other end's port: %s; PSD_RDMA_DEVICE names "
                         "another device",
                         self->port.name, strerror(code));
    return 0;
}
