/* Linux halves the window of CUBIC and Reno for each retransmission timeout in which a connection
 * does not use it, so a step that follows a second of compute starts slowly. Only root can turn
 * that off, or count on being allowed BBR, which keeps its rate.
 *
 * The kernel spares a connection that has sent within the timeout, and whose program waits for room
 * to write. So an idle connection is *held*: it is corked behind one Filler, which is too much
 * under its mark for unsent bytes, and each tick pushes that one out with the next. As RFC 7661
 * asks of a window that is kept, its bursts are bounded, and it is given up after five minutes. */
#include "proto/net/path.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include "proto/net/tcp_state.h"

#define LONGEST_HOLD_MS 300000

/* A tick may miss a short step, but not its window, which slow start makes twice as large. */
#define LARGEST_BURST_BYTES (128 * KIB)
#define LARGEST_UNPACED_WINDOW 180

/* A new connection has half as many segments. */
#define SMALLEST_KEPT_WINDOW 20

/* A held connection takes a write of half a Filler, such as a heartbeat, and stays held. */
#define FILLER_BYTES 160
#define SMALL_WRITE_BYTES (FILLER_BYTES / 2)

/* The kernel counts a connection's busy time in jiffies. */
#define SHORTEST_SAMPLE_US 40000

static void set_option(const struct path *path, int name, int value)
{
    setsockopt(path->fd, IPPROTO_TCP, name, &value, sizeof value);
}

static struct tcp_state measure(struct path *path)
{
    struct tcp_state state = tcp_state_of(path->fd);
    path->channel->round_trip_us = state.round_trip_us;
    uint64_t busy_us = state.busy_us - path->busy_us;
    if (busy_us >= SHORTEST_SAMPLE_US) {
        path->channel->bytes_per_ms = 1 + (state.acked_bytes - path->acked_bytes) * 1000 / busy_us;
        path->acked_bytes = state.acked_bytes;
        path->busy_us = state.busy_us;
    }
    return state;
}

/* Pacing spreads a step over a quarter of a round trip or more, however small that step is, and
 * cannot be turned off again. */
static void pace_if_bulky(struct path *path, const struct tcp_state *state)
{
    uint64_t any_rate = UINT64_MAX - 1; /* no limit at all would mean no pacing */
    bool bulky = state->window_segments > LARGEST_UNPACED_WINDOW ||
                 state->flying_bytes + state->unsent_bytes > LARGEST_BURST_BYTES;
    if (path->paced || !bulky || state->round_trip_us < LONG_TRIP_US)
        return;
    path->paced = true;
    setsockopt(path->fd, SOL_SOCKET, SO_MAX_PACING_RATE, &any_rate, sizeof any_rate);
}

/* ---- Holding */

static void release(struct path *path)
{
    if (!path->held)
        return;
    path->held = false;
    path->busy_us += tcp_state_of(path->fd).busy_us - path->held_at_busy_us; /* a Filler's */
    set_option(path, TCP_NOTSENT_LOWAT, path->unsent_mark);
    set_option(path, TCP_CORK, 0);
}

static bool write_bytes(struct path *path, const uint8_t *bytes, size_t size, int flags)
{
    ssize_t written = send(path->fd, bytes, size, MSG_NOSIGNAL | flags);
    channel_sent(path->channel, written < 0 ? 0 : (size_t)written);
    return written == (ssize_t)size;
}

/* The Filler's first byte ends the segment that waits, and its rest is the next to wait. Whatever
 * is left unwritten goes the usual way. */
static void push_filler(struct path *path)
{
    static uint8_t zeros[FILLER_BYTES];
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    Pb__Filler filler = PB__FILLER__INIT;
    filler.zeros = (ProtobufCBinaryData){sizeof zeros, zeros};
    bool pushed = channel_is_drained(path->channel);
    if (pushed)
        channel_send(path->channel, &filler.base);
    pushed = pushed && !channel_is_drained(path->channel) &&
             channel_output(path->channel, parts) == 1 &&
             write_bytes(path, parts->iov_base, 1, MSG_EOR) &&
             write_bytes(path, (uint8_t *)parts->iov_base + 1, parts->iov_len - 1, 0);
    if (!pushed) {
        release(path);
        return;
    }
    poll(&(struct pollfd){path->fd, POLLOUT, 0}, 1, 0); /* this is how a program waits for room */
}

static bool is_worth_holding(const struct path *path, const struct tcp_state *state)
{
    return path->channel->round_trip_us >= LONG_TRIP_US &&
           state->window_segments > SMALLEST_KEPT_WINDOW && !tcp_uses_bbr(path->fd);
}

static void hold(struct path *path, const struct tcp_state *state)
{
    path->held_at_busy_us = state->busy_us;
    set_option(path, TCP_CORK, 1);
    /* The kernel takes a write below this mark, but has room only below half of it. */
    set_option(path, TCP_NOTSENT_LOWAT, 2 * FILLER_BYTES);
    path->held = true;
    push_filler(path);
}

/* ---- Events */

void path_open(struct path *path, int fd, struct channel *channel)
{
    *path = (struct path){channel, .fd = fd};
    channel->bytes_per_ms = UNKNOWN_BYTES_PER_MS;
    path_limit_unsent(path, UNSENT_BYTES);
    measure(path);
}

void path_close(struct path *path)
{
    if (!path->channel)
        return;
    release(path);
    path->channel->round_trip_us = 0;
    path->channel->bytes_per_ms = 0;
    *path = (struct path){0};
}

void path_before_write(struct path *path, struct spans output)
{
    if (!path->channel || spans_size(output) <= SMALL_WRITE_BYTES)
        return;
    release(path);
    path->idle_ms = 0;
    path->needs_ticks = true;
}

void path_after_write(struct path *path)
{
    if (path->held)
        push_filler(path);
}

void path_limit_unsent(struct path *path, size_t bytes)
{
    int mark = (int)min_u64(bytes, UNSENT_BYTES);
    if (mark != path->unsent_mark && !path->held)
        set_option(path, TCP_NOTSENT_LOWAT, mark);
    path->unsent_mark = mark;
}

void path_tick(struct path *path)
{
    if (!path->needs_ticks)
        return;
    bool idle = path->idle_ms > 0;
    path->idle_ms += PATH_TICK_MS;
    if (path->idle_ms > LONGEST_HOLD_MS) {
        release(path);
        path->needs_ticks = false;
    } else if (path->held) {
        push_filler(path);
    } else {
        struct tcp_state state = measure(path);
        pace_if_bulky(path, &state);
        idle = idle && state.unsent_bytes == 0 && channel_is_drained(path->channel);
        path->needs_ticks = !idle || is_worth_holding(path, &state);
        if (idle && path->needs_ticks)
            hold(path, &state);
    }
}
