/* A device that only takes time. A stream is the moment at which its queued work would end, so
 * work overlaps as on a GPU, and costs the host no more than a sleep. */
#include "trainer/backend/host.h"

#include <stdatomic.h>
#include <stdlib.h>

struct emulated_device {
    struct device device;
    double flops_per_s, bytes_per_s;
};

/* Both a stream and an event. */
struct timeline {
    const struct emulated_device *device;
    _Atomic uint64_t end_ns;
    bool timer;
};

static struct device *open_device(const struct device_options *options, struct error *error)
{
    if (!(options->emulated_flops_per_s > 0 && options->emulated_bytes_per_s > 0)) {
        error_format(error, "an emulated device needs speeds above 0");
        return NULL;
    }
    struct emulated_device *self = host_zeroed(sizeof(*self), error);
    if (!self)
        return NULL;
    self->device = (struct device){
        .backend = backend_emulated(),
        .name = "emulated compute",
        .memory_bytes = SIZE_MAX / 4,
        .precision = PRECISION_FP32,
        .input_channel_unit = 1,
    };
    self->flops_per_s = options->emulated_flops_per_s;
    self->bytes_per_s = options->emulated_bytes_per_s;
    return &self->device;
}

static void close_device(struct device *device)
{
    free(device);
}

static size_t available_bytes(struct device *device)
{
    return device->memory_bytes;
}

static struct timeline *new_timeline(struct device *device, struct error *error)
{
    struct timeline *timeline = host_zeroed(sizeof(*timeline), error);
    if (timeline)
        timeline->device = (struct emulated_device *)device;
    return timeline;
}

static int sleep_until_end(const struct timeline *timeline)
{
    uint64_t end_ns = timeline->end_ns;
    struct timespec end = {(time_t)(end_ns / 1000000000), (long)(end_ns % 1000000000)};
    while (monotonic_ns() < end_ns)
        (void)clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
    return 0;
}

static struct stream *stream_create(struct device *device, struct error *error)
{
    return (struct stream *)new_timeline(device, error);
}

static void stream_destroy(struct stream *stream)
{
    free(stream);
}

static int stream_finish(struct stream *stream, UNUSED struct error *error)
{
    return sleep_until_end((struct timeline *)stream);
}

static struct event *event_create(struct device *device, struct error *error)
{
    return (struct event *)new_timeline(device, error);
}

static void event_destroy(struct event *event)
{
    free(event);
}

static void event_record(struct event *event, struct stream *stream)
{
    struct timeline *timeline = (struct timeline *)event;
    timeline->end_ns =
        max_u64(((struct timeline *)stream)->end_ns, timeline->timer ? monotonic_ns() : 0);
}

static struct event *timer_create_emulated(struct device *device, struct error *error)
{
    struct timeline *timeline = new_timeline(device, error);
    if (timeline)
        timeline->timer = true;
    return (struct event *)timeline;
}

static int64_t timer_gap_ns(struct event *from, struct event *to)
{
    return (int64_t)(((struct timeline *)to)->end_ns - ((struct timeline *)from)->end_ns);
}

static void stream_wait(struct stream *stream, struct event *event)
{
    struct timeline *timeline = (struct timeline *)stream;
    timeline->end_ns = max_u64(timeline->end_ns, ((struct timeline *)event)->end_ns);
}

static bool event_done(struct event *event)
{
    return monotonic_ns() >= ((struct timeline *)event)->end_ns;
}

static int event_finish(struct event *event, UNUSED struct error *error)
{
    return sleep_until_end((struct timeline *)event);
}

static void queue(struct stream *stream, double flops, size_t bytes)
{
    struct timeline *timeline = (struct timeline *)stream;
    double seconds =
        flops / timeline->device->flops_per_s + (double)bytes / timeline->device->bytes_per_s;
    timeline->end_ns = max_u64(timeline->end_ns, monotonic_ns()) + (uint64_t)(seconds * 1e9);
}

static void copy(struct stream *stream, UNUSED void *to, UNUSED const void *from, size_t bytes)
{
    queue(stream, 0, bytes);
}

static void zero(struct stream *stream, UNUSED void *memory, size_t bytes)
{
    queue(stream, (double)bytes, 0);
}

/* One term is taken to be the device's own, and the others to cross its link. */
static void sum(struct stream *stream, const struct weighted_sum *terms)
{
    queue(stream, 2.0 * terms->terms * (double)terms->count,
          (size_t)(terms->terms - 1) * terms->count * sizeof(float));
}

static void optimize(struct stream *stream, const struct rule_pass *pass)
{
    queue(stream, 8 * (double)pass->count, 0);
}

static struct prepared_op *prepare(UNUSED struct device *device, const struct op *op,
                                   struct op_needs *needs, struct error *error)
{
    struct op *kept = host_zeroed(sizeof(*kept), error);
    if (kept)
        *kept = *op;
    *needs = (struct op_needs){0};
    return (struct prepared_op *)kept;
}

static void release(struct prepared_op *prepared)
{
    free(prepared);
}

static void forward(struct stream *stream, struct prepared_op *prepared,
                    UNUSED const struct op_buffers *buffers)
{
    queue(stream, op_flops((struct op *)prepared), 0);
}

static void backward(struct stream *stream, struct prepared_op *prepared,
                     UNUSED const struct op_buffers *buffers)
{
    const struct op *op = (struct op *)prepared;
    queue(stream, op_flops(op) * (op->needs_dx + op->needs_d_variables), 0);
}

const struct backend *backend_emulated(void)
{
    static const struct backend table = {
        .version = PSD_VERSION,
        .name = "emulated",
        .count_devices = host_count_devices,
        .open = open_device,
        .close = close_device,
        .reach = host_reach,
        .available_bytes = available_bytes,
        .allocate = host_allocate,
        .free = host_free,
        .pin = host_pin,
        .unpin = host_unpin,
        .stream_create = stream_create,
        .stream_destroy = stream_destroy,
        .stream_finish = stream_finish,
        .event_create = event_create,
        .event_destroy = event_destroy,
        .event_record = event_record,
        .stream_wait = stream_wait,
        .event_done = event_done,
        .event_finish = event_finish,
        .timer_create = timer_create_emulated,
        .timer_gap_ns = timer_gap_ns,
        .copy = copy,
        .zero = zero,
        .sum = sum,
        .optimize = optimize,
        .prepare = prepare,
        .release = release,
        .forward = forward,
        .backward = backward,
    };
    return &table;
}
