
#include "trainer/run/describe.h"

#include <inttypes.h>

#include "proto/base/cores.h"

static int64_t own_batch(const struct run *run)
{
    return (int64_t)run->teams[0].size * run->teams[0].batch_size;
}

static int64_t global_batch(const struct run *run)
{
    if (run->token.step_samples > 0 && !run->options->evaluate_only)
        return run->token.step_samples;
    return own_batch(run) * run->devices.teams;
}

static double peak_rate(const struct run *run)
{
    bool async = run->options->mode == LW_ASYNC;
    return recipe_peak_rate(&run->task.recipe, &run->token,
                            async ? own_batch(run) : global_batch(run));
}

static const char *precision_name(const struct run *run)
{
    return precision_names[run->devices.items[0]->precision == PRECISION_BF16];
}

static void print_gpu(const struct devices *devices, int index)
{
    char name[16];
    char peers[8 * UPDATE_MAX_DEVICES] = "";
    size_t used = 0;
    for (int i = 0; i < devices->count; i++) {
        if (devices->peers[index] >> i & 1)
            used += (size_t)snprintf(peers + used, sizeof peers - used, "%s %d", used ? "," : "",
                                     devices->ids[i]);
    }
    snprintf(name, sizeof name, "GPU %d", devices->ids[index]);
    const char *access = devices->count > 1 ? ", no peer access" : "";
    report_heading(name, "%s, %.1f GiB%s%s", devices->items[index]->name,
                   (double)devices->items[index]->memory_bytes / (1 << 30),
                   used ? ", peer access to" : access, peers);
}

static void print_devices(const struct run *run)
{
    const struct devices *devices = &run->devices;
    const char *many = plural((uint64_t)devices->count);
    if (devices->on_cpu) {
        const char *why = devices->why_cpu.text;
        report_heading("Devices", "%d CPU replica%s of %d thread%s, %s, on %s%s%s", devices->count,
                       many, devices->threads, plural((uint64_t)devices->threads),
                       precision_name(run), devices->items[0]->name,
                       why[0] ? "; no GPU is used: " : "", why);
        return;
    }
    report_heading("Devices", "%d GPU%s (%s), %s", devices->count, many,
                   devices->items[0]->backend->name, precision_name(run));
    for (int i = 0; i < devices->count; i++)
        print_gpu(devices, i);
}

static void print_task(const struct run *run)
{
    const struct task *task = &run->task;
    const struct graph_options *input = graph_options(task->graph);
    const char *from = run->options->init_from;
    report_heading("Model", "%s, %zu parameters%s%s", task->model->name,
                   graph_parameter_count(task->graph), from ? ", from " : "", from ? from : "");
    char counts[96] = "";
    if (!task->data->synthetic)
        snprintf(counts, sizeof counts, ", %" PRId64 " training and %" PRId64 " test images",
                 task->data->train_count, task->data->test_count);
    report_heading("Dataset", "%s%s, %dx%dx%d, %d classes", task->data->name, counts, input->height,
                   input->width, input->channels, input->classes);
}

static void print_recipe(const struct run *run)
{
    const struct recipe *recipe = &run->task.recipe;
    const lw_optimizer *optimizer = &recipe->optimizer;
    const char *scopes[] = {"", " on weights", " on all but norms"};
    struct error more = {""};
    if (optimizer->momentum > 0)
        error_append(&more, ", momentum %g", optimizer->momentum);
    if (run->options->alpha != UNSET)
        error_append(&more, ", alpha %g", optimizer->alpha);
    if (run->options->beta1 != UNSET || run->options->beta2 != UNSET)
        error_append(&more, ", betas %g and %g", optimizer->beta1, optimizer->beta2);
    if (run->options->epsilon != UNSET)
        error_append(&more, ", epsilon %g", optimizer->epsilon);
    if (optimizer->clip_value > 0)
        error_append(&more, ", clipped at %g", optimizer->clip_value);
    report_heading("Optimizer", "%s%s, learning rate %.4g (%s)%s, weight decay %g%s",
                   optimizer_names[recipe->choice],
                   optimizer->tensorflow != 0 ? " (TensorFlow's)" : "", peak_rate(run),
                   recipe->schedule_name, more.text, optimizer->weight_decay,
                   scopes[run->options->decay_on]);
}

static void print_update(const struct run *run)
{
    const struct options *options = run->options;
    lw_stats stats = update_stats(run->teams[0].update);
    char where[96] = "an embedded shard";
    if (run->devices.resident)
        snprintf(
            where, sizeof where, "no shard: values stay on the device%s",
            plural(run->devices.update == UPDATE_REPLICATED ? (uint64_t)run->devices.count : 1));
    else if (options->servers)
        snprintf(where, sizeof where, "%d shard%s (%d over TCP, %d by shared memory), %s",
                 stats.shards, plural((uint64_t)stats.shards), stats.shards - stats.shared_shards,
                 stats.shared_shards, wire_names[options->wire]);
    report_heading("Variable update", "%s, %s", update_names[run->devices.update], where);
    int world = run->token.world > 0 ? run->token.world : 1;
    report_heading("Sync", "%s, %d worker%s", options->mode == LW_SYNC ? "True" : "False", world,
                   plural((uint64_t)world));
}

static void print_header(const struct run *run)
{
    const struct recipe *recipe = &run->task.recipe;
    const char *work = run->options->forward_only      ? "forward only"
                       : run->options->mode == LW_SYNC ? "sync training"
                                                       : "async training";
    if (run->options->job)
        report_heading("Job", "%s", run->options->job);
    print_task(run);
    if (run->options->evaluate_only)
        report_heading("Mode", "evaluation%s",
                       run->task.test_split == DATA_TEST ? "" : " of all images, with no test set");
    else if (recipe->steps)
        report_heading("Mode", "%s, %" PRId64 " step%s (%" PRId64 " untimed)", work, recipe->steps,
                       plural((uint64_t)recipe->steps), recipe->untimed_steps);
    else
        report_heading("Mode", "%s, %g epochs, augmentation %s%s", work,
                       (double)recipe->total_samples / (double)recipe->epoch_samples,
                       augment_names[recipe->augment.kind],
                       recipe->augment.colour ? " and colour" : "");
    report_heading("Batch size", "%" PRId64 " global, %d per device", global_batch(run),
                   run->teams[0].batch_size);
    print_devices(run);
    if (!run->options->evaluate_only && !run->options->forward_only) {
        print_recipe(run);
        print_update(run);
    }
}

static json_t *common_settings(const struct run *run)
{
    const struct devices *devices = &run->devices;
    const struct graph_options *input = graph_options(run->task.graph);
    json_t *names = json_array();
    for (int i = 0; i < devices->count; i++)
        json_array_append_new(names, report_text(devices->items[i]->name));
    return json_pack("{ss so s[iii] si ss so si ss si sI so so ss}", "model", run->task.model->name,
                     "data", report_text(run->options->data ? run->options->data : "synthetic"),
                     "image_shape", input->height, input->width, input->channels, "classes",
                     input->classes, "device", devices->items[0]->backend->name, "devices", names,
                     "threads", devices->threads * devices->count, "precision", precision_name(run),
                     "batch_size", run->teams[0].batch_size, "global_batch_size",
                     (json_int_t)global_batch(run), "ps", report_text(run->options->servers),
                     "init_from", report_text(run->options->init_from), "job",
                     run->options->job ? run->options->job : "default");
}

static json_t *training_settings(const struct run *run)
{
    const struct options *options = run->options;
    const struct recipe *recipe = &run->task.recipe;
    return json_pack(
        "{ss ss ss si ss sf so sf sf sf ss sI sI sb sb}", "mode", mode_names[options->mode],
        "variable_update", update_names[run->devices.update], "wire", wire_names[options->wire],
        "shards", update_stats(run->teams[0].update).shards, "optimizer",
        optimizer_names[recipe->choice], "lr", peak_rate(run), "lr_schedule",
        report_text(recipe->schedule_name), "momentum", recipe->optimizer.momentum, "weight_decay",
        recipe->optimizer.weight_decay, "label_smoothing", options->label_smoothing, "augment",
        augment_names[recipe->augment.kind], "untimed_steps", (json_int_t)recipe->untimed_steps,
        "seed", (json_int_t)options->seed, "deterministic", options->deterministic, "forward_only",
        options->forward_only);
}

void run_describe(struct run *run)
{
    if (run->described)
        return;
    run->described = true;
    print_header(run);
    report_settings(run->report, common_settings(run));
    if (!run->options->evaluate_only)
        report_settings(run->report, training_settings(run));
}

void run_conclude(struct run *run, const struct time_spent *spent)
{
    lw_stats stats = update_stats(run->teams[0].update);
    struct setting setting = {
        .on_cpu = run->devices.on_cpu,
        .emulated = backend_is_emulated(run->devices.items[0]->backend),
        .evaluates_only = run->options->evaluate_only,
        .embedded = !run->options->servers,
        .over_tcp = stats.shared_shards < stats.shards && run->options->servers,
        .fp32_wire = run->options->wire == LW_FP32,
        .int8_wire = run->options->wire == LW_INT8,
        .cores = usable_cores(),
        .workers = run->token.world,
        .shards = stats.shards,
        .async = run->options->mode == LW_ASYNC,
        .all_reduces = run->devices.update == UPDATE_DISTRIBUTED_ALL_REDUCE,
        .job_flag = options_job_flag(run->options),
    };
    report_bound(run->report, spent, &setting);
}
