#include "tests/trainer/cuda/model_cases.h"

#include "trainer/graph/instance.h"
#include "trainer/models/model.h"

#include <stdlib.h>

#define CLASSES 10

/* With batch norm's usual bias of 0, half of the ReLUs are shut, and a deep network magnifies
 * rounding until its gradients say nothing. This shuts about one in 40. */
#define NORM_BIAS 2.0F

/* What an arithmetic allows the gradient of one variable. No GPU has been held to these. */
struct allowance {
    double tolerance; /* below 1, so that a gradient that is missing or doubled fails */

    /* The gradient of a bias before batch norm cancels to nothing but rounding. So a vector's
     * counts as at least this long, where 1 is the root mean square of all variables' lengths. */
    double least_length;

    /* That of batch norm's own bias nearly cancels, so one ReLU that rounding flips can move it by
     * a tenth. It counts as at least this long, where 1 is the length of its weight's gradient. */
    double least_norm_bias;
};

static const struct allowance in_fp32 = {0.05, 1e-4, 1}, when_rounded = {0.7, 1e-2, 0};

/* What a run leaves on the host. Variables lie end to end, each on a boundary of 64 bytes. */
struct outcome {
    float *gradients, *logits;
    double loss;
};

struct run {
    const struct model_case *test;
    const struct graph *graph;
    struct backend backend;
    struct device *device;
    struct instance *instance;
    size_t floats, pixel_count;
    float *values, *gradients;
    uint8_t *pixels;
    int32_t *labels;
};

static size_t offset_of(const struct graph *graph, int variable)
{
    size_t offset = 0;
    for (int i = 0; i < variable; i++)
        offset += round_up(graph_variable(graph, i)->count, 16);
    return offset;
}

static void *zeros(size_t count, size_t size)
{
    void *memory = calloc(max_u64(count, 1), size);
    if (!memory)
        abort();
    return memory;
}

static int transfer(struct run *run, void *to, const void *from, size_t bytes, struct error *error)
{
    run->backend.copy(instance_stream(run->instance), to, from, bytes);
    return run->backend.stream_finish(instance_stream(run->instance), error);
}

/* Batch norm's running mean comes right after it. */
static bool is_norm_bias(const struct graph *graph, int variable)
{
    return variable + 1 < graph_variable_count(graph) &&
           graph_variable(graph, variable)->kind == VARIABLE_TRAINED &&
           graph_variable(graph, variable + 1)->kind == VARIABLE_AVERAGED;
}

static int load_variables(struct run *run, struct error *error)
{
    int count = graph_variable_count(run->graph);
    float *initial = zeros(run->floats, sizeof *initial);
    float **addresses = zeros(2 * (size_t)count, sizeof(void *));
    for (int i = 0; i < count; i++) {
        size_t offset = offset_of(run->graph, i);
        graph_initialize(run->graph, i, 1, initial + offset);
        for (size_t k = 0; is_norm_bias(run->graph, i) && k < graph_variable(run->graph, i)->count;
             k++)
            initial[offset + k] = NORM_BIAS;
        addresses[i] = run->values + offset;
        addresses[count + i] = run->gradients + offset;
    }
    instance_bind(run->instance, addresses, addresses + count);
    run->backend.zero(instance_stream(run->instance), run->gradients, run->floats * sizeof(float));
    int result = transfer(run, run->values, initial, run->floats * sizeof(float), error);
    free(initial);
    free((void *)addresses);
    return result;
}

/* Images, labels and dropout all follow the number. */
static int load_batch(struct run *run, int number, struct device_batch *batch, struct error *error)
{
    int samples = run->test->batch_size;
    uint8_t *pixels = zeros(run->pixel_count, 1);
    int32_t *labels = zeros(samples, sizeof *labels);
    uint64_t state = number;
    for (size_t i = 0; i < run->pixel_count; i++)
        pixels[i] = (uint8_t)random_next(&state);
    for (int i = 0; i < samples; i++)
        labels[i] = (int32_t)(random_next(&state) % CLASSES);
    *batch = (struct device_batch){run->pixels, run->labels, samples, (int64_t)number * samples};
    int result = transfer(run, run->pixels, pixels, run->pixel_count, error) ||
                 transfer(run, run->labels, labels, samples * sizeof *labels, error);
    free(pixels);
    free(labels);
    return result ? -1 : 0;
}

static int take_steps(struct run *run, int steps, struct outcome *outcome, struct error *error)
{
    struct device_batch batch;
    struct score score = {0};
    for (int left = steps; left > 0; left--) {
        score = (struct score){0};
        if (load_batch(run, left, &batch, error) < 0 ||
            instance_train(run->instance, &batch, NULL, error) != 0 ||
            instance_score(run->instance, &score, error) < 0)
            return -1;
    }
    outcome->loss = score.loss / run->test->batch_size;
    if (transfer(run, outcome->gradients, run->gradients, run->floats * sizeof(float), error) < 0 ||
        instance_evaluate(run->instance, &batch, NULL, error) != 0)
        return -1;
    return instance_logits(run->instance, outcome->logits, error);
}

static int open_run(struct run *run, const struct device_options *options, struct error *error)
{
    const struct backend *backend = &run->backend;
    struct instance_options wanted = {run->test->batch_size, .training = true, .seed = 5};
    struct device *device = run->device = backend->open(options, error);
    if (!device)
        return -1;
    device->backend = backend;
    run->values = backend->allocate(device, run->floats * sizeof(float), error);
    run->gradients = backend->allocate(device, run->floats * sizeof(float), error);
    run->pixels = backend->allocate(device, run->pixel_count, error);
    run->labels = backend->allocate(device, run->test->batch_size * sizeof(int32_t), error);
    if (run->values && run->gradients && run->pixels && run->labels)
        run->instance = instance_create(run->graph, device, &wanted, error);
    return run->instance ? load_variables(run, error) : -1;
}

static void close_run(struct run *run)
{
    if (!run->device)
        return;
    instance_destroy(run->instance);
    run->backend.free(run->device, run->values);
    run->backend.free(run->device, run->gradients);
    run->backend.free(run->device, run->pixels);
    run->backend.free(run->device, run->labels);
    run->backend.close(run->device);
}

static void (*real_replay)(struct stream *stream, struct recording *recording);
static int replays;

static void counted_replay(struct stream *stream, struct recording *recording)
{
    replays++;
    real_replay(stream, recording);
}

static int run_on(struct run run, const struct backend *backend,
                  const struct device_options *options, int steps, struct outcome *outcome,
                  struct error *error)
{
    run.backend = *backend;
    real_replay = backend->replay;
    run.backend.replay = backend->replay ? counted_replay : NULL;
    replays = 0;
    outcome->gradients = zeros(run.floats, sizeof(float));
    outcome->logits = zeros((size_t)run.test->batch_size * CLASSES, sizeof(float));
    int result = open_run(&run, options, error) < 0 ? -1 : take_steps(&run, steps, outcome, error);
    close_run(&run);

    /* Forward and backward are a recording each, from the second step on. */
    if (result == 0 && backend->replay && !options->plain && replays != 2 * (steps - 1))
        return error_set(error, "a recording was refused: %d replays in %d steps", replays, steps);
    return result;
}

struct distance {
    double apart, length; /* sums of squares */
};

static void measure(struct distance *distance, const float *got, const float *wanted, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        distance->apart += ((double)got[i] - wanted[i]) * ((double)got[i] - wanted[i]);
        distance->length += (double)wanted[i] * wanted[i];
    }
}

static double relative(struct distance distance)
{
    return distance.apart == 0 ? 0 : sqrt(distance.apart / distance.length);
}

struct worst {
    const char *name;
    double off;
};

/* Each variable by itself, since a few long gradients would hide the others in a sum. */
static struct worst find_worst(const struct graph *graph, const struct outcome *got,
                               const struct outcome *wanted, double least_square,
                               double least_norm_bias)
{
    double previous_square = 0;
    struct worst worst = {"none", 0};
    for (int i = 0; i < graph_variable_count(graph) && !isnan(worst.off); i++) {
        const struct variable *variable = graph_variable(graph, i);
        size_t offset = offset_of(graph, i);
        struct distance distance = {0};
        if (variable->kind == VARIABLE_AVERAGED)
            continue;
        measure(&distance, got->gradients + offset, wanted->gradients + offset, variable->count);
        if (is_norm_bias(graph, i))
            distance.length =
                fmax(distance.length, least_norm_bias * least_norm_bias * previous_square);
        previous_square = distance.length;
        if (variable->rank == 1)
            distance.length = fmax(distance.length, least_square);
        if (!(relative(distance) <= worst.off))
            worst = (struct worst){variable->name, relative(distance)};
    }
    return worst;
}

static bool compare(const struct run *run, struct allowance allowance, const struct outcome *got,
                    const struct outcome *wanted, FILE *report)
{
    const struct model_case *test = run->test;
    struct distance logits = {0}, gradients = {0}, statistics = {0};
    measure(&logits, got->logits, wanted->logits, (size_t)test->batch_size * CLASSES);
    for (int i = 0; i < graph_variable_count(run->graph); i++) {
        const struct variable *variable = graph_variable(run->graph, i);
        size_t offset = offset_of(run->graph, i);
        measure(variable->kind == VARIABLE_AVERAGED ? &statistics : &gradients,
                got->gradients + offset, wanted->gradients + offset, variable->count);
    }
    double mean_square = gradients.length / graph_variable_count(run->graph);
    struct worst worst = find_worst(run->graph, got, wanted,
                                    allowance.least_length * allowance.least_length * mean_square,
                                    allowance.least_norm_bias);
    double tolerance = test->gradient_tolerance > 0
                           ? fmin(test->gradient_tolerance, allowance.tolerance)
                           : allowance.tolerance;
    bool good = worst.off <= tolerance && relative(logits) <= test->logit_tolerance &&
                relative(statistics) <= test->logit_tolerance &&
                fabs(got->loss - wanted->loss) <= test->logit_tolerance * wanted->loss;
    fprintf(report,
            "%-4s %s: loss %.5f against %.5f; off by %.1e in logits, %.1e in statistics, %.1e in "
            "the worst gradient (%s)\n",
            good ? "ok" : "FAIL", test->model, got->loss, wanted->loss, relative(logits),
            relative(statistics), worst.off, worst.name);
    return good;
}

int model_case_run(const struct model_case *test, const struct backend *backend,
                   const struct device_options *options, int steps, FILE *report)
{
    const struct device_options reference = {
        .precision = PRECISION_FP32, .plain = true, .threads = 1};
    const struct model *model = model_find(test->model);
    struct graph_options shape = model_usual_options(model);
    shape.height = shape.width = test->image_size;
    shape.classes = CLASSES;
    shape.label_smoothing = 0.1F;
    struct error error;
    struct graph *graph = model_build(model, &shape, &error);
    struct run run = {
        .test = test,
        .graph = graph,
        .floats = graph ? offset_of(graph, graph_variable_count(graph)) : 0,
        .pixel_count = (size_t)test->batch_size * shape.height * shape.width * shape.channels,
    };
    struct outcome got = {0}, wanted = {0};
    bool ran = graph && run_on(run, backend, options, steps, &got, &error) == 0 &&
               run_on(run, backend_cpu(), &reference, 1, &wanted, &error) == 0;
    if (!ran)
        fprintf(report, "FAIL %s: %s\n", test->model, error.text);
    bool rounds = options->precision != PRECISION_FP32 || !options->exact;
    bool good = ran && compare(&run, rounds ? when_rounded : in_fp32, &got, &wanted, report);
    free(got.gradients);
    free(got.logits);
    free(wanted.gradients);
    free(wanted.logits);
    graph_destroy(graph);
    return !good;
}
