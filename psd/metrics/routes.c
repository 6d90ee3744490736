#include "psd/metrics/routes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "psd/metrics/page.h"

#define MIN_STALL_MS 5000
#define MIN_PAUSE_NS 100000000  /* between two reports, */
#define PAUSE_PER_COST 50       /* and longer where they are costly, */
#define MAX_PAUSE_NS 2000000000 /* but no scrape may time out for it */

/* For a lack of memory it answers nobody. */
static void serve_page(struct routes *routes, const struct delivery *delivery)
{
    if (!delivery->report)
        return;
    Pb__JobReports *jobs = pb__job_reports__unpack(NULL, delivery->report_size, delivery->report);
    struct evbuffer *page = jobs ? evbuffer_new() : NULL;
    if (page && page_write(page, routes->config, jobs, routes->started_ns))
        http_answer_waiting(&routes->http, PAGE_TYPE, page);
    if (page)
        evbuffer_free(page);
    pb__job_reports__free_unpacked(jobs, NULL);
}

static void on_delivered(int fd, short events UNUSED, void *context)
{
    struct routes *routes = context;
    struct delivery delivery;
    if (read(fd, &delivery, sizeof delivery) != sizeof delivery) {
        event_base_loopbreak(routes->loop);
        return;
    }
    uint64_t pause_ns = max_u64(PAUSE_PER_COST * delivery.cost_ns, MIN_PAUSE_NS);
    routes->next_report_ns = monotonic_ns() + min_u64(pause_ns, MAX_PAUSE_NS);
    routes->asked = false;
    serve_page(routes, &delivery);
    free(delivery.report);
}

static void on_pause_over(int fd UNUSED, short events UNUSED, void *wanted)
{
    uv_async_send(wanted);
}

static void answer_scrape(struct routes *routes, struct evhttp_request *request)
{
    uint64_t now_ns = monotonic_ns();
    long pause_us = (long)(max_u64(routes->next_report_ns, now_ns) - now_ns) / 1000;
    http_put_off(&routes->http, request);
    if (!routes->asked)
        event_add(routes->pause, &(struct timeval){pause_us / 1000000, pause_us % 1000000});
    routes->asked = true;
}

/* The control loop waits for every lane at each tick, so a lane that hangs shows here too. Workers
 * give up on a shard after the same time. */
static void answer_probe(const struct routes *routes, struct evhttp_request *request,
                         const char *weakness)
{
    uint64_t beat_ns = *routes->beat_ns, stalled_ms = (monotonic_ns() - beat_ns) / 1000000;
    struct error line;
    bool stalled = stalled_ms >= max_u64(routes->config->timeout_ms, MIN_STALL_MS);
    if (stalled)
        error_format(&line, "the shard has stood still for %" PRIu64 " s\n", stalled_ms / 1000);
    else
        error_format(&line, "%s\n", weakness ? weakness : "ok");
    http_answer(request, stalled || weakness ? HTTP_SERVUNAVAIL : HTTP_OK, line.text);
}

static void route(struct evhttp_request *request, void *routes)
{
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    if (!(evhttp_request_get_command(request) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD))) {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", "GET, HEAD");
        http_answer(request, HTTP_BADMETHOD, "use GET or HEAD\n");
    } else if (path && strcmp(path, "/metrics") == 0) {
        answer_scrape(routes, request);
    } else if (path && strcmp(path, "/healthz") == 0) {
        answer_probe(routes, request, NULL);
    } else if (path && strcmp(path, "/readyz") == 0) {
        answer_probe(routes, request, ((struct routes *)routes)->weakness);
    } else {
        http_answer(request, HTTP_NOTFOUND, "psd serves /metrics, /healthz and /readyz\n");
    }
}

int routes_open(struct routes *routes, int listening_fd, int delivery_fd, struct error *error)
{
    routes->started_ns = monotonic_ns();
    struct event_base *loop = routes->loop = event_base_new();
    if (!loop)
        return error_set(error, "--metrics: out of memory or descriptors");
    routes->pause = evtimer_new(loop, on_pause_over, routes->wanted);
    routes->delivered = event_new(loop, delivery_fd, EV_READ | EV_PERSIST, on_delivered, routes);
    if (!http_open(&routes->http, loop, listening_fd, route, routes) || !routes->pause ||
        !routes->delivered || event_add(routes->delivered, NULL) < 0)
        return error_set(error, "out of memory");
    return 0;
}

void *routes_run(void *routes)
{
    event_base_dispatch(((struct routes *)routes)->loop);
    return NULL;
}

void routes_close(struct routes *routes)
{
    http_close(&routes->http);
    if (routes->pause)
        event_free(routes->pause);
    if (routes->delivered)
        event_free(routes->delivered);
    if (routes->loop)
        event_base_free(routes->loop);
}
