/* The CPU's table. Work runs at once on the calling thread and its team, so a stream and an event
 * are nothing but their device. */
#include "trainer/backend/cpu/dispatch.h"
#include "trainer/backend/cpu/kernel.h"
#include "trainer/backend/cpu/onednn.h"
#include "trainer/backend/cpu/threads.h"
#include "trainer/backend/host.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_THREADS 1024
#define TASK_FLOATS 65536
#define BLOCK_FLOATS 1024

struct cpu_device {
    struct device device;
    struct device_options options;
    pthread_mutex_t lock;
    struct error failure; /* the first; empty while there is none */
};

static void name_processor(struct device *device)
{
    static const char key[] = "model name\t: ";
    (void)snprintf(device->name, sizeof(device->name), "CPU");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    for (char line[sizeof(device->name)]; fgets(line, sizeof(line), file);) {
        if (strncmp(line, key, strlen(key)) == 0) {
            line[strcspn(line, "\n")] = 0;
            (void)snprintf(device->name, sizeof(device->name), "%s", line + strlen(key));
            break;
        }
    }
    (void)fclose(file);
}

static enum precision choose_precision(const struct device_options *options)
{
    if (options->precision == PRECISION_BF16 && options->exact)
        return PRECISION_BF16;
    return options->precision != PRECISION_FP32 && onednn_has(ISA_BF16) ? PRECISION_BF16
                                                                        : PRECISION_FP32;
}

static struct device *open_device(const struct device_options *options, struct error *error)
{
    if (options->threads < 1 || options->threads > MAX_THREADS) {
        error_format(error, "%d threads are impossible: use --threads from 1 to %d",
                     options->threads, MAX_THREADS);
        return NULL;
    }
    struct cpu_device *self = host_zeroed(sizeof(*self), error);
    if (!self)
        return NULL;
    self->options = *options;
    self->options.precision = choose_precision(options);
    self->device = (struct device){
        .backend = backend_cpu(),
        .memory_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE),
        .precision = self->options.precision,
        .input_channel_unit = 1,
        .host_memory = true,
    };
    name_processor(&self->device);
    pthread_mutex_init(&self->lock, NULL);
    return &self->device;
}

static void close_device(struct device *device)
{
    if (device)
        pthread_mutex_destroy(&((struct cpu_device *)device)->lock);
    free(device);
}

static int report_failure(struct cpu_device *self, struct error *error)
{
    pthread_mutex_lock(&self->lock);
    int result = self->failure.text[0] ? error_set(error, "%s", self->failure.text) : 0;
    pthread_mutex_unlock(&self->lock);
    return result;
}

static struct stream *stream_create(struct device *device, UNUSED struct error *error)
{
    return (struct stream *)device;
}

static void stream_destroy(UNUSED struct stream *stream)
{
}

static int stream_finish(struct stream *stream, struct error *error)
{
    return report_failure((struct cpu_device *)stream, error);
}

static struct event *event_create(struct device *device, UNUSED struct error *error)
{
    return (struct event *)device;
}

static void event_destroy(UNUSED struct event *event)
{
}

static void event_record(UNUSED struct event *event, UNUSED struct stream *stream)
{
}

static void stream_wait(UNUSED struct stream *stream, UNUSED struct event *event)
{
}

static bool event_done(UNUSED struct event *event)
{
    return true;
}

static int event_finish(struct event *event, struct error *error)
{
    return report_failure((struct cpu_device *)event, error);
}

static void copy(UNUSED struct stream *stream, void *to, const void *from, size_t bytes)
{
    if (to != from)
        memcpy(to, from, bytes);
}

static void zero(UNUSED struct stream *stream, void *memory, size_t bytes)
{
    memset(memory, 0, bytes);
}

static int threads_of(const struct stream *stream)
{
    return ((const struct cpu_device *)stream)->options.threads;
}

VECTORISED static void sum_task(const void *context, size_t index, UNUSED int thread)
{
    const struct weighted_sum *terms = context;
    size_t end = min_u64(terms->count, (index + 1) * TASK_FLOATS);
    for (size_t at = index * TASK_FLOATS; at < end; at += BLOCK_FLOATS) {
        size_t count = min_u64(BLOCK_FLOATS, end - at);
        float total[BLOCK_FLOATS];
        for (size_t i = 0; i < count; i++)
            total[i] = terms->weights[0] * terms->from[0][at + i];
        for (int term = 1; term < terms->terms; term++) {
            for (size_t i = 0; i < count; i++)
                total[i] += terms->weights[term] * terms->from[term][at + i];
        }
        memcpy(terms->to + at, total, count * sizeof(float));
    }
}

static void sum(struct stream *stream, const struct weighted_sum *terms)
{
    threads_run(threads_of(stream), divide_up(terms->count, TASK_FLOATS), sum_task, terms);
}

/* With the kind as a constant, the loop is vectorised. */
ALWAYS_INLINE void apply_rule(const struct rule_pass *pass, size_t begin, size_t end,
                              enum rule_kind kind)
{
    struct rule rule = pass->rule;
    rule.kind = kind;
    float *restrict value = pass->value;
    const float *restrict gradient = pass->gradient;
    float *restrict first = pass->first ? pass->first : value; /* unused where it was NULL */
    float *restrict second = pass->second ? pass->second : value;
    for (size_t i = begin; i < end; i++)
        value[i] = rule_apply(&rule, value[i], gradient[i], &first[i], &second[i]);
}

VECTORISED static void optimize_task(const void *context, size_t index, UNUSED int thread)
{
    const struct rule_pass *pass = context;
    size_t begin = index * TASK_FLOATS;
    size_t end = min_u64(pass->count, begin + TASK_FLOATS);
    if (pass->rule.kind == RULE_SGD)
        apply_rule(pass, begin, end, RULE_SGD);
    else if (pass->rule.kind == RULE_RMSPROP)
        apply_rule(pass, begin, end, RULE_RMSPROP);
    else if (pass->rule.kind == RULE_ADAM)
        apply_rule(pass, begin, end, RULE_ADAM);
    else if (pass->rule.kind == RULE_ADAGRAD)
        apply_rule(pass, begin, end, RULE_ADAGRAD);
    else
        apply_rule(pass, begin, end, RULE_ADAMW);
}

static void optimize(struct stream *stream, const struct rule_pass *pass)
{
    threads_run(threads_of(stream), divide_up(pass->count, TASK_FLOATS), optimize_task, pass);
}

static struct prepared_op *prepare(struct device *device, const struct op *op,
                                   struct op_needs *needs, struct error *error)
{
    return dispatch_prepare(&((struct cpu_device *)device)->options, op, needs, error);
}

static void run(struct stream *stream, struct prepared_op *prepared,
                const struct op_buffers *buffers, bool is_backward)
{
    struct cpu_device *self = (struct cpu_device *)stream;
    struct error error;
    if (dispatch_run(prepared, buffers, is_backward, &error) == 0)
        return;
    pthread_mutex_lock(&self->lock);
    if (!self->failure.text[0])
        self->failure = error;
    pthread_mutex_unlock(&self->lock);
}

static void forward(struct stream *stream, struct prepared_op *prepared,
                    const struct op_buffers *buffers)
{
    run(stream, prepared, buffers, false);
}

static void backward(struct stream *stream, struct prepared_op *prepared,
                     const struct op_buffers *buffers)
{
    run(stream, prepared, buffers, true);
}

const struct backend *backend_cpu(void)
{
    static const struct backend table = {
        .version = PSD_VERSION,
        .name = "cpu",
        .count_devices = host_count_devices,
        .open = open_device,
        .close = close_device,
        .reach = host_reach,
        .available_bytes = host_available_bytes,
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
        .copy = copy,
        .zero = zero,
        .sum = sum,
        .optimize = optimize,
        .prepare = prepare,
        .release = dispatch_release,
        .forward = forward,
        .backward = backward,
    };
    return &table;
}
