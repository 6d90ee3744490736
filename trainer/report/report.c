#include "trainer/report/report.h"

#include "proto/base/atomic_file.h"
#include "proto/base/text.h"
#include "trainer/report/console.h"
#include "trainer/report/events.h"
#include "trainer/report/speed.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define JSON_VERSION 1

struct report {
    struct report_options options;
    const struct log *log;
    struct events *events;
    struct error events_failure; /* why they were closed early */
    json_t *json;
    struct speed speed;
};

struct report *report_open(struct report_options options, const struct log *log,
                           struct error *error)
{
    const char *logdir = options.logdir;
    struct report *report = calloc(1, sizeof *report);
    if (!report) {
        error_format(error, "out of memory");
        return NULL;
    }
    report->options = options;
    report->log = log;
    report->json = json_pack("{si ss}", "format", JSON_VERSION, "version", PSD_VERSION);
    report->events = logdir ? events_open(logdir, error) : NULL;
    if (logdir && !report->events) {
        error_prepend(error, "--logdir");
        report_close(report);
        return NULL;
    }
    return report;
}

void report_close(struct report *report)
{
    if (!report)
        return;
    events_close(report->events);
    json_decref(report->json);
    free(report);
}

void report_settings(struct report *report, json_t *settings)
{
    json_object_update_new(report->json, settings);
}

json_t *report_text(const char *text)
{
    if (!text)
        return json_null();
    json_t *string = json_string(text);
    char *plain = string ? NULL : strdup(text);
    for (char *c = plain; c && *c; c++)
        *c = (char)((unsigned char)*c < 0x80 ? *c : '?');
    string = plain ? json_string(plain) : string;
    free(plain);
    return string;
}

/* JSON has no NaN. */
static json_t *real(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

void report_heading(const char *name, const char *format, ...)
{
    char value[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    text_clean(value); /* a folder's name must not add a line that scripts would read */
    console_print("%s:%*s %s", name, (int)(sizeof "Variable update" - 1 - strlen(name)), "", value);
}

static void give_up_events(struct report *report)
{
    log_warning(report->log, "%s; training goes on without TensorBoard events",
                report->events_failure.text);
    events_close(report->events);
    report->events = NULL;
}

static void plot(struct report *report, int64_t step, const char *tag, double value)
{
    if (report->events && events_add(report->events, step, tag, value, &report->events_failure) < 0)
        give_up_events(report);
}

void report_reach(struct report *report, int64_t step)
{
    if (report->events && events_reach(report->events, step, &report->events_failure) < 0)
        give_up_events(report);
}

int report_check_events(struct report *report, struct error *error)
{
    if (report->events)
        events_sync(report->events, &report->events_failure);
    if (!report->events_failure.text[0])
        return 0;
    return error_set(error, "--logdir lacks events: %s", report->events_failure.text);
}

void report_step(struct report *report, const struct step_report *step)
{
    speed_add(&report->speed, step->images, step->seconds);
    int64_t number = report->speed.steps;
    bool with_accuracy = report->options.with_accuracy;
    if (number == 1)
        console_print("Step\tImg/sec\ttotal_loss%s",
                      with_accuracy ? "\ttop_1_accuracy\ttop_5_accuracy" : "");
    else if (number % report->options.steps_per_line != 0)
        return;
    char accuracy[32] = "";
    if (with_accuracy)
        snprintf(accuracy, sizeof accuracy, "\t%.3f\t%.3f", step->top1, step->top5);
    struct speed_figures figures = speed_figures(&report->speed);
    console_print("%" PRId64 "\timages/sec: %.1f +/- %.1f (jitter = %.1f)\t%.3f%s", number,
                  figures.images_per_sec, figures.uncertainty, figures.jitter, step->loss,
                  accuracy);
    plot(report, step->step, "train/loss", step->loss);
    plot(report, step->step, "train/top1", step->top1);
    plot(report, step->step, "train/learning_rate", step->learning_rate);
    plot(report, step->step, "train/images_per_sec", (double)step->images / step->seconds);
}

static void print_count(const char *what, int64_t count)
{
    if (count > 0)
        console_print("%s: %" PRId64, what, count);
}

void report_total(struct report *report, const struct total_report *total)
{
    struct speed *speed = &report->speed;
    speed->seconds += total->tail_seconds;
    double seconds = total->timed_seconds > 0 ? total->timed_seconds : INFINITY;
    double rate = (double)total->timed_images / seconds;
    double input_share = total->input_wait_seconds / seconds;
    double server_share = total->server_wait_seconds / seconds;
    if (speed->steps > 0) {
        console_print("total images/sec: %.2f", rate);
        console_print("  That is the whole job, %d worker%s: %" PRId64 " images in %.2f s. Every "
                      "worker prints it, so do not add them up.",
                      total->workers, plural((uint64_t)total->workers), total->timed_images,
                      seconds);
        if (total->roster_changed)
            console_print("  Workers came or went during the timed steps.");
        console_print("time of a step: %.1f ms", 1e3 * speed->seconds / (double)speed->steps);
        console_print("time waiting: %.1f%% for input, %.1f%% for servers and other workers",
                      100 * input_share, 100 * server_share);
    }
    print_count("steps with a gradient that came too late", total->late_steps);
    print_count("steps with a gradient that was not finite", total->rejected_steps);
    print_count("broken images skipped", total->broken_images);
    report_settings(
        report,
        json_pack(
            "{sb sI sI sf sf sf so sf sf si sb sI sI sI}", "finished", total->finished, "steps",
            (json_int_t)total->steps, "timed_steps", (json_int_t)speed->steps, "seconds",
            total->timed_seconds, "images_per_sec", rate, "worker_images_per_sec",
            speed_figures(speed).images_per_sec, "loss", real(total->loss), "input_wait",
            input_share, "server_wait", server_share, "workers", total->workers, "workers_changed",
            total->roster_changed, "late_steps", (json_int_t)total->late_steps, "rejected_steps",
            (json_int_t)total->rejected_steps, "broken_images", (json_int_t)total->broken_images));
}

void report_bound(struct report *report, const struct time_spent *spent,
                  const struct setting *setting)
{
    struct bound bound = {.share = NAN};
    if (spent->seconds > 0) {
        bound = bound_find(spent, setting);
        console_print("%s", bound.sentence);
    }
    report_settings(
        report, json_pack("{so so so so so}", "bound", report_text(bound.cause), "bound_limit",
                          report_text(bound.limit), "bound_share", real(bound.share),
                          "bound_worker", bound.worker ? json_integer(bound.worker) : json_null(),
                          "bound_sentence", report_text(bound.cause ? bound.sentence : NULL)));
}

void report_test(struct report *report, const struct test_report *test, bool final)
{
    if (final) {
        console_print("test loss: %.4f on %" PRId64 " images", test->loss, test->images);
        console_print("top-5: %.1f%%", 100 * test->top5);
        console_print("top-1: %.1f%%", 100 * test->top1);
        report_settings(report, json_pack("{so so so sI}", "top1", real(test->top1), "top5",
                                          real(test->top5), "test_loss", real(test->loss),
                                          "test_images", (json_int_t)test->images));
    } else {
        console_print("epoch %.2f (step %" PRId64 "): top-1 %.1f%%, top-5 %.1f%%, test loss %.4f",
                      test->epoch, test->step, 100 * test->top1, 100 * test->top5, test->loss);
    }
    plot(report, test->step, "test/top1", test->top1);
    plot(report, test->step, "test/top5", test->top5);
    plot(report, test->step, "test/loss", test->loss);
}

int report_write_json(const struct report *report, const char *path, struct error *error)
{
    char *text = json_dumps(report->json, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
    if (!text)
        return error_set(error, "out of memory for %s", path);
    size_t length = strlen(text);
    text[length] = '\n';
    int result = atomic_file_save(path, text, length + 1, error);
    free(text);
    return result;
}
