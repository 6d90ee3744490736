#include "psd/metrics/http.h"

#include <ctype.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "proto/base/util.h"
#include "proto/bounds.h"

#define SWEEP_US 500000
#define DEADLINE_NS ((uint64_t)10 * 1000000000) /* for a whole connection */
#define PATIENCE_NS ((uint64_t)5 * 1000000000)  /* with an answer that was put off */
#define MAX_REQUEST_BYTES (32 * KIB)

#define EACH_CLIENT(client, http)                                                                  \
    for (struct http_client * (client) = (http)->clients;                                          \
         (client) < (http)->clients + HTTP_MAX_CLIENTS; (client)++)

/* ---- Answers */

static void send_answer(struct evhttp_request *request, int status, const char *type)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    char size[24];
    snprintf(size, sizeof size, "%zu", evbuffer_get_length(body));
    evhttp_add_header(headers, "Content-Type", type);
    evhttp_add_header(headers, "Content-Length", size);
    evhttp_add_header(headers, "Cache-Control", "no-store");
    evhttp_add_header(headers, "Connection", "close");
    if (evhttp_request_get_command(request) == EVHTTP_REQ_HEAD)
        evbuffer_drain(body, SIZE_MAX);
    evhttp_send_reply(request, status, NULL, NULL);
}

void http_answer(struct evhttp_request *request, int status, const char *line)
{
    evbuffer_add(evhttp_request_get_output_buffer(request), line, strlen(line));
    send_answer(request, status, "text/plain; charset=utf-8");
}

void http_put_off(struct http *http, struct evhttp_request *request)
{
    struct evhttp_connection *connection = evhttp_request_get_connection(request);
    EACH_CLIENT(client, http) {
        if (client->stream == evhttp_connection_get_bufferevent(connection)) {
            client->waiting = request;
            client->asked_ns = monotonic_ns();
            return;
        }
    }
    http_answer(request, HTTP_SERVUNAVAIL, "psd is out of memory\n");
}

void http_answer_waiting(struct http *http, const char *type, struct evbuffer *body)
{
    EACH_CLIENT(client, http) {
        if (!client->waiting ||
            evbuffer_add_buffer_reference(evhttp_request_get_output_buffer(client->waiting), body))
            continue;
        send_answer(client->waiting, HTTP_OK, type);
        client->waiting = NULL;
    }
}

static void end_wait(struct http_client *client)
{
    if (client->waiting)
        http_answer(client->waiting, HTTP_SERVUNAVAIL, "the shard is busy; try again\n");
    client->waiting = NULL;
}

/* ---- Clients. Each holds a reference to its stream, which so outlives the server's use of it. */

/* libevent would call a request that is too long malformed, and wait for the end of a first line
 * that is no HTTP. It gives up by itself once this has answered. */
static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context)
{
    struct http_client *client = context;
    const char *refusal = NULL;
    if (client->received_bytes == 0 && change->n_added && !isalpha(*evbuffer_pullup(input, 1)))
        refusal = "HTTP/1.1 400 Bad Request\r\n\r\npsd's --metrics port speaks plain HTTP/1\n";
    client->received_bytes += change->n_added;
    if (client->received_bytes > MAX_REQUEST_BYTES && change->n_added)
        refusal = "HTTP/1.1 431 Request Header Fields Too Large\r\n\r\na request may have 32 KiB\n";
    if (refusal && send(bufferevent_getfd(client->stream), refusal, strlen(refusal), 0) > 0)
        shutdown(bufferevent_getfd(client->stream), SHUT_WR);
}

/* The descriptor is closed at once, since libevent accepts a whole flood before it frees any. */
static void drop(struct http_client *client)
{
    if (!client->stream)
        return;
    int fd = bufferevent_getfd(client->stream);
    end_wait(client);
    bufferevent_trigger_event(client->stream, BEV_EVENT_ERROR, 0);
    bufferevent_setfd(client->stream, -1);
    bufferevent_decref(client->stream);
    close(fd);
    *client = (struct http_client){0};
}

/* The lower, the sooner it gives way: a free place, the idle by age, and then those being served.
 */
static uint64_t claim_of(const struct http_client *client)
{
    bool served = client->waiting ||
                  (client->stream && evbuffer_get_length(bufferevent_get_output(client->stream)));
    return client->accepted_ns + (served ? 2 * DEADLINE_NS : 0);
}

static struct bufferevent *admit(struct event_base *loop, void *context)
{
    struct http *http = context;
    struct http_client *place = http->clients;
    EACH_CLIENT(client, http)
        place = claim_of(client) < claim_of(place) ? client : place;
    drop(place);
    struct bufferevent *stream = bufferevent_socket_new(loop, -1, BEV_OPT_CLOSE_ON_FREE);
    if (!stream)
        return NULL;
    *place = (struct http_client){stream, .accepted_ns = monotonic_ns()};
    bufferevent_incref(stream);
    bufferevent_setwatermark(stream, EV_READ, 0, 2 * MAX_REQUEST_BYTES);
    evbuffer_add_cb(bufferevent_get_input(stream), on_input, place);
    return stream;
}

static void on_sweep(int fd UNUSED, short events UNUSED, void *context)
{
    struct http *http = context;
    EACH_CLIENT(client, http) {
        bufferevent_event_cb in_use = NULL;
        if (client->stream)
            bufferevent_getcb(client->stream, NULL, NULL, &in_use, NULL);
        if (!in_use || monotonic_ns() - client->accepted_ns >= DEADLINE_NS)
            drop(client);
        else if (monotonic_ns() - client->asked_ns >= PATIENCE_NS)
            end_wait(client);
    }
    evconnlistener_enable(http->listener);
}

/* Until the next sweep, or a lack of descriptors would make the loop spin. */
static void on_accept_failure(struct evconnlistener *listener, void *context UNUSED)
{
    evconnlistener_disable(listener);
}

bool http_open(struct http *http, struct event_base *loop, int fd,
               void (*route)(struct evhttp_request *, void *), void *context)
{
    http->server = evhttp_new(loop);
    http->sweep = event_new(loop, -1, EV_PERSIST, on_sweep, http);
    http->listener = evconnlistener_new(loop, NULL, NULL, LEV_OPT_CLOSE_ON_FREE, 0, fd);
    if (!http->server || !http->sweep || !http->listener)
        return false;
    evconnlistener_set_error_cb(http->listener, on_accept_failure);
    evhttp_set_allowed_methods(http->server, UINT16_MAX);
    evhttp_set_max_headers_size(http->server, MAX_REQUEST_BYTES);
    evhttp_set_max_body_size(http->server, MAX_REQUEST_BYTES);
    evhttp_set_bevcb(http->server, admit, http);
    evhttp_set_gencb(http->server, route, context);
    return evhttp_bind_listener(http->server, http->listener) &&
           event_add(http->sweep, &(struct timeval){.tv_usec = SWEEP_US}) == 0;
}

void http_close(struct http *http)
{
    EACH_CLIENT(client, http)
        drop(client);
    if (http->sweep)
        event_free(http->sweep);
    if (http->server)
        evhttp_free(http->server);
}
