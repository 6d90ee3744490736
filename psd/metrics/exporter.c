#include "psd/metrics/exporter.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "psd/metrics/page.h"

#define BEAT_MS 500
#define MIN_STALL_MS 5000
#define MIN_PAUSE_MS 100  /* between two reports, */
#define PAUSE_PER_COST 50 /* and longer where they are costly, */
#define MAX_PAUSE_MS 2000 /* but no scrape may time out for it */

/* ---- On the control loop */

static void on_beat(uv_timer_t *timer)
{
    CONTAINER_OF(timer, struct exporter, beat)->beat_ns = monotonic_ns();
}

static void on_wanted(uv_async_t *async)
{
    struct exporter *exporter = CONTAINER_OF(async, struct exporter, wanted);
    struct delivery *delivery = &exporter->delivery;
    if (exporter->filled)
        return;
    uint64_t began_ns = monotonic_ns();
    delivery->report =
        shard_report(exporter->server->shard, &delivery->report_size, &delivery->counts);
    delivery->cost_ns = monotonic_ns() - began_ns;
    exporter->filled = true;
    uv_async_send(&exporter->delivered);
}

/* ---- On its own thread */

static struct http_body *make_page(const struct exporter *exporter)
{
    const struct delivery *delivery = &exporter->delivery;
    Pb__ShardReport *report =
        delivery->report ? pb__shard_report__unpack(NULL, delivery->report_size, delivery->report)
                         : NULL;
    struct http_body *body = report ? calloc(1, sizeof *body) : NULL;
    FILE *out = body ? open_memstream(&body->text, &body->size) : NULL;
    bool whole = out != NULL;
    if (out) {
        body->type = PAGE_TYPE;
        page_write(out, &(struct page_facts){exporter->config, report, &delivery->counts,
                                             exporter->started_ns});
        whole = !ferror(out);
        whole &= fclose(out) == 0;
    }
    if (report)
        pb__shard_report__free_unpacked(report, NULL);
    if (whole)
        return body;
    if (body)
        free(body->text);
    free(body);
    return NULL;
}

static void on_delivered(uv_async_t *async)
{
    struct exporter *exporter = CONTAINER_OF(async, struct exporter, delivered);
    if (!exporter->filled)
        return;
    uint64_t pause_ms = PAUSE_PER_COST * exporter->delivery.cost_ns / 1000000;
    exporter->next_report_ms =
        uv_now(async->loop) + min_u64(max_u64(pause_ms, MIN_PAUSE_MS), MAX_PAUSE_MS);
    http_answer_waiting(&exporter->http, make_page(exporter));
    free(exporter->delivery.report);
    exporter->delivery.report = NULL;
    exporter->filled = exporter->asked = false;
}

static void on_pause_over(uv_timer_t *timer)
{
    uv_async_send(&CONTAINER_OF(timer, struct exporter, pause)->wanted);
}

static void ask_for_report(struct exporter *exporter)
{
    uint64_t now_ms = uv_now(&exporter->net.loop);
    if (!exporter->asked)
        uv_timer_start(&exporter->pause, on_pause_over,
                       max_u64(exporter->next_report_ms, now_ms) - now_ms, 0);
    exporter->asked = true;
}

/* The control loop waits for every lane at each tick, so a lane that hangs shows here too. Workers
 * give up on a shard after the same time. */
static void answer_probe(const struct exporter *exporter, struct http_client *client)
{
    uint64_t beat_ns = exporter->beat_ns, stalled_ms = (monotonic_ns() - beat_ns) / 1000000;
    struct error line;
    error_format(&line, "the shard has stood still for %" PRIu64 " s\n", stalled_ms / 1000);
    if (stalled_ms < max_u64(exporter->config->timeout_ms, MIN_STALL_MS))
        http_answer(client, HTTP_STATUS_OK, "ok\n");
    else
        http_answer(client, HTTP_STATUS_SERVICE_UNAVAILABLE, line.text);
}

static void route(struct http_server *http, struct http_client *client, const char *path)
{
    struct exporter *exporter = CONTAINER_OF(http, struct exporter, http);
    if (strcmp(path, "/metrics") == 0)
        ask_for_report(exporter);
    else if (strcmp(path, "/healthz") == 0)
        answer_probe(exporter, client);
    else
        http_answer(client, HTTP_STATUS_NOT_FOUND, "psd serves /metrics and /healthz\n");
}

static void on_stop(uv_async_t *async)
{
    uv_stop(async->loop);
}

static void *run(void *loop)
{
    uv_run(loop, UV_RUN_DEFAULT);
    return NULL;
}

/* ---- Its life */

int exporter_open(struct exporter *exporter, struct server *server,
                  const struct shard_config *config, const struct address *address,
                  struct error *error)
{
    exporter->server = server;
    exporter->config = config;
    exporter->beat_ns = exporter->started_ns = monotonic_ns();
    if (net_init(&exporter->net, error) < 0)
        return -1;
    uv_loop_t *loop = &exporter->net.loop;
    uv_timer_init(loop, &exporter->pause);
    uv_async_init(loop, &exporter->delivered, on_delivered);
    uv_async_init(loop, &exporter->stop, on_stop);
    exporter->http.route = route;
    if (http_listen(&exporter->http, &exporter->net, address, "--metrics", error) < 0)
        return -1;
    uv_async_init(&server->net.loop, &exporter->wanted, on_wanted);
    uv_timer_init(&server->net.loop, &exporter->beat);
    uv_timer_start(&exporter->beat, on_beat, 0, BEAT_MS);
    return 0;
}

int exporter_start(struct exporter *exporter, struct error *error)
{
    exporter->beat_ns = monotonic_ns();
    if (net_thread_start(&exporter->thread, "psd-metrics", run, &exporter->net.loop, error) < 0)
        return -1;
    exporter->runs = true;
    log_info(exporter->config->log, "serving /metrics and /healthz on %s",
             exporter->http.listener.address);
    return 0;
}

void exporter_close(struct exporter *exporter)
{
    if (!exporter->pause.loop)
        return;
    if (exporter->runs) {
        uv_async_send(&exporter->stop);
        pthread_join(exporter->thread, NULL);
    }
    http_drop_clients(&exporter->http);
    net_stop(&exporter->net);
    net_free(&exporter->net);
    free(exporter->delivery.report);
}
