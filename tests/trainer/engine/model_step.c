/* One evaluation and one training step of a model on the CPU, from a file to a file.
 *
 * The input holds "pixels" (U8, NHWC), "labels" (I32), and any variables that are not to keep their
 * initial values. The output holds each variable, "gradient/NAME" for each, the evaluation's
 * "logits", and "scores": loss, top-1 and top-5 of the evaluation, then of the training step. */
#include "proto/base/flags.h"
#include "proto/base/safetensors.h"
#include "tests/trainer/engine/op_trial.h"
#include "tests/trainer/engine/rig.h"

#include <stdlib.h>
#include <string.h>

static int load(struct rig *rig, const struct safetensors *file, struct error *error)
{
    const struct stored_tensor *pixels = safetensors_find(file, "pixels");
    memcpy(rig->pixels, pixels->data, stored_tensor_bytes(pixels));
    memcpy(rig->labels, safetensors_find(file, "labels")->data,
           (size_t)rig->batch.samples * sizeof(int32_t));
    for (int i = 0; i < graph_variable_count(rig->graph); i++) {
        const struct variable *variable = graph_variable(rig->graph, i);
        const struct stored_tensor *given = safetensors_find(file, variable->name);
        if (given && stored_tensor_count(given) != variable->count)
            return error_set(error, "%s has another size", variable->name);
        if (given && stored_tensor_to_floats(given, rig->values[i], error) < 0)
            return -1;
    }
    return 0;
}

static int save(const struct rig *rig, const char *path, const float *logits,
                const struct score *scores, struct error *error)
{
    size_t count = (size_t)graph_variable_count(rig->graph);
    struct stored_tensor *tensors = must_allocate(2 * count + 2, sizeof(*tensors));
    char(*names)[2 * VARIABLE_NAME_BYTES] = must_allocate(count, sizeof(*names));
    for (size_t i = 0; i < count; i++) {
        const struct variable *variable = graph_variable(rig->graph, (int)i);
        tensors[i] = (struct stored_tensor){variable->name, DTYPE_F32, variable->rank, {0}, NULL};
        memcpy(tensors[i].shape, variable->shape, sizeof(variable->shape));
        tensors[count + i] = tensors[i];
        snprintf(names[i], sizeof(names[i]), "gradient/%s", variable->name);
        tensors[count + i].name = names[i];
        tensors[i].data = rig->values[i];
        tensors[count + i].data = rig->gradients[i];
    }
    double sums[2][3];
    for (int i = 0; i < 2; i++) {
        sums[i][0] = scores[i].loss;
        sums[i][1] = (double)scores[i].top1;
        sums[i][2] = (double)scores[i].top5;
    }
    int classes = graph_options(rig->graph)->classes;
    tensors[2 * count] =
        (struct stored_tensor){"logits", DTYPE_F32, 2, {rig->batch.samples, classes}, logits};
    tensors[2 * count + 1] = (struct stored_tensor){"scores", DTYPE_F64, 2, {2, 3}, sums};
    int status = safetensors_write(path, tensors, 2 * count + 2, NULL, error);
    free(tensors);
    free(names);
    return status;
}

static int step(struct rig *rig, const char *path, struct error *error)
{
    size_t count = (size_t)rig->batch.samples * (size_t)graph_options(rig->graph)->classes;
    float *logits = must_allocate(count, sizeof(float));
    struct score scores[2] = {{0}};
    bool failed = instance_evaluate(rig->instance, &rig->batch, NULL, error) < 0 ||
                  instance_score(rig->instance, &scores[0], error) < 0 ||
                  instance_logits(rig->instance, logits, error) < 0 ||
                  instance_train(rig->instance, &rig->batch, NULL, error) < 0 ||
                  instance_score(rig->instance, &scores[1], error) < 0 ||
                  save(rig, path, logits, scores, error) < 0;
    free(logits);
    return failed ? -1 : 0;
}

int main(int argc, char **argv)
{
    static struct words words;
    int64_t classes = 10;
    double smoothing = 0;
    const struct flag flags[] = {
        {"classes", "N", "default 10", .integer = &classes, .min = 1, .max = 100000},
        {"label-smoothing", "X", "default 0", .real = &smoothing, .max = 1},
        {0},
    };
    struct command command = {.name = "model_step",
                              .usage = "MODEL INPUT OUTPUT [FLAGS]",
                              .flags = flags,
                              .words = &words};
    flags_parse_or_exit(&command, argc, argv);
    const struct model *model = words.count == 3 ? model_find(words.items[0]) : NULL;
    if (!model)
        flags_fail(&command, "name a model and two files");
    struct error error;
    struct safetensors *file = safetensors_open(words.items[1], &error);
    if (!file)
        flags_fail(&command, "%s", error.text);
    const struct stored_tensor *pixels = safetensors_find(file, "pixels");
    if (!pixels || !safetensors_find(file, "labels"))
        flags_fail(&command, "the input lacks pixels or labels");

    struct graph_options images = {
        .height = (int)pixels->shape[1],
        .width = (int)pixels->shape[2],
        .channels = (int)pixels->shape[3],
        .classes = (int)classes,
        .mean = {0.485F, 0.456F, 0.406F},
        .std = {0.229F, 0.224F, 0.225F},
        .label_smoothing = (float)smoothing,
    };
    struct device_options settings = {.precision = PRECISION_FP32, .threads = 2};
    struct instance_options options = {.batch_size = (int)pixels->shape[0], .training = true};
    struct rig rig;
    bool failed = rig_open(&rig, model_build(model, &images, &error),
                           backend_cpu()->open(&settings, &error), &options, &error) < 0 ||
                  load(&rig, file, &error) < 0 || step(&rig, words.items[2], &error) < 0;
    if (failed)
        fprintf(stderr, "%s\n", error.text);
    rig_close(&rig);
    safetensors_close(file);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
