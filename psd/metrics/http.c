#include "psd/metrics/http.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SWEEP_MS 500
#define PATIENCE_MS 5000             /* with an answer that was put off */
#define MAX_REQUEST_BYTES (32 * KIB) /* of its head */
#define MAX_IGNORED_BYTES MIB        /* that follow it */
#define PLAIN_TEXT "text/plain; charset=utf-8"

struct http_client {
    struct http_server *server;
    uv_tcp_t tcp;
    enum {
        CLIENT_ASKING,
        CLIENT_WAITING,
        CLIENT_ANSWERED,
    } state;
    uint64_t accepted_ms, asked_ms;
    bool sent_all, heard_all;

    http_parser parser;
    uint64_t received_bytes;
    char path[64]; /* cut short, and then it matches no route */

    uv_write_t write;
    uv_shutdown_t shutdown;
    char head[512];
    struct http_body *body;
};

static void release(struct http_body *body)
{
    if (body && --body->holders == 0) {
        free(body->text);
        free(body);
    }
}

static void on_closed(uv_handle_t *handle)
{
    struct http_client *client = CONTAINER_OF(handle, struct http_client, tcp);
    release(client->body);
    free(client);
}

static void drop(struct http_client *client)
{
    struct http_server *server = client->server;
    if (uv_is_closing((uv_handle_t *)&client->tcp))
        return;
    uint32_t at = 0;
    while (server->clients[at] != client)
        at++;
    for (server->client_count--; at < server->client_count; at++)
        server->clients[at] = server->clients[at + 1];
    uv_close((uv_handle_t *)&client->tcp, on_closed);
}

void http_drop_clients(struct http_server *server)
{
    while (server->client_count > 0)
        drop(server->clients[0]);
}

/* ---- Answers */

/* Closing with unread input would reset the connection, and could cost the client its answer. So
 * the client closes first, unless its time runs out. */
static void on_sent(uv_shutdown_t *request, int status)
{
    struct http_client *client = CONTAINER_OF(request, struct http_client, shutdown);
    client->sent_all = true;
    if (status < 0 || client->heard_all)
        drop(client);
}

/* With `body`, or else with `line`. */
static void answer(struct http_client *client, enum http_status status, struct http_body *body,
                   const char *line)
{
    bool bare = client->parser.method == HTTP_HEAD;
    client->state = CLIENT_ANSWERED;
    client->body = body;
    if (body)
        body->holders++;
    snprintf(client->head, sizeof client->head,
             "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\n%s"
             "Cache-Control: no-store\r\nConnection: close\r\n\r\n%s",
             status, http_status_str(status), body ? body->type : PLAIN_TEXT,
             body ? body->size : strlen(line),
             status == HTTP_STATUS_METHOD_NOT_ALLOWED ? "Allow: GET, HEAD\r\n" : "",
             body || bare ? "" : line);
    uv_buf_t parts[] = {{client->head, strlen(client->head)}, {0}};
    if (body && !bare)
        parts[1] = (uv_buf_t){body->text, body->size};
    uv_stream_t *stream = (uv_stream_t *)&client->tcp;
    if (uv_write(&client->write, stream, parts, parts[1].len ? 2 : 1, NULL) < 0 ||
        uv_shutdown(&client->shutdown, stream, on_sent) < 0)
        drop(client);
}

void http_answer(struct http_client *client, enum http_status status, const char *line)
{
    answer(client, status, NULL, line);
}

void http_answer_waiting(struct http_server *server, struct http_body *body)
{
    if (body)
        body->holders = 1;
    for (uint32_t i = server->client_count; i-- > 0;) {
        if (server->clients[i]->state == CLIENT_WAITING)
            answer(server->clients[i], body ? HTTP_STATUS_OK : HTTP_STATUS_SERVICE_UNAVAILABLE,
                   body, "psd is out of memory\n");
    }
    release(body);
}

/* ---- Requests */

static int on_target(http_parser *parser, const char *bytes, size_t size)
{
    struct http_client *client = CONTAINER_OF(parser, struct http_client, parser);
    strncat(client->path, bytes, min_u64(size, sizeof client->path - 1 - strlen(client->path)));
    return 0;
}

static int on_head_complete(http_parser *parser)
{
    http_parser_pause(parser, 1);
    return 0;
}

static void serve(struct http_client *client)
{
    if (client->parser.method != HTTP_GET && client->parser.method != HTTP_HEAD) {
        http_answer(client, HTTP_STATUS_METHOD_NOT_ALLOWED, "use GET or HEAD\n");
        return;
    }
    client->path[strcspn(client->path, "?")] = '\0';
    client->state = CLIENT_WAITING;
    client->asked_ms = uv_now(client->tcp.loop);
    client->server->route(client->server, client, client->path);
}

static void parse(struct http_client *client, const char *bytes, size_t size)
{
    static const http_parser_settings settings = {.on_url = on_target,
                                                  .on_headers_complete = on_head_complete};
    http_parser_execute(&client->parser, &settings, bytes, size);
    enum http_errno result = HTTP_PARSER_ERRNO(&client->parser);
    if (result == HPE_PAUSED)
        serve(client);
    else if (result != HPE_OK)
        http_answer(client, HTTP_STATUS_BAD_REQUEST,
                    "this is psd's --metrics port, which speaks plain HTTP/1\n");
    else if (client->received_bytes >= MAX_REQUEST_BYTES)
        http_answer(client, HTTP_STATUS_REQUEST_HEADER_FIELDS_TOO_LARGE,
                    "a request may have 32 KiB\n");
}

static void lend_input(uv_handle_t *handle, size_t suggested UNUSED, uv_buf_t *buffer)
{
    struct http_server *server = CONTAINER_OF(handle, struct http_client, tcp)->server;
    *buffer = (uv_buf_t){server->input, sizeof server->input};
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct http_client *client = CONTAINER_OF(stream, struct http_client, tcp);
    client->received_bytes += size > 0 ? (uint64_t)size : 0;
    if (size == UV_EOF && client->state != CLIENT_ASKING && !client->sent_all)
        client->heard_all = true;
    else if (size < 0 || client->received_bytes > MAX_IGNORED_BYTES)
        drop(client);
    else if (size > 0 && client->state == CLIENT_ASKING)
        parse(client, buffer->base, (size_t)size);
}

/* ---- Connections */

/* Those who say nothing, or have been answered, go before a scraper that is being served. */
static void make_room(struct http_server *server)
{
    for (uint32_t i = 0; i < server->client_count; i++) {
        if (server->clients[i]->state == CLIENT_ASKING || server->clients[i]->sent_all) {
            drop(server->clients[i]);
            return;
        }
    }
    drop(server->clients[0]);
}

static void on_connection(uv_stream_t *listening, int status)
{
    struct http_server *server = CONTAINER_OF(listening, struct http_server, listener.tcp);
    if (status < 0)
        return;
    if (server->client_count == HTTP_MAX_CLIENTS)
        make_room(server);
    struct http_client *client = calloc(1, sizeof *client);
    if (!client) {
        server->unaccepted = true; /* libuv listens no further until it is accepted */
        return;
    }
    client->server = server;
    client->accepted_ms = uv_now(listening->loop);
    server->clients[server->client_count++] = client;
    http_parser_init(&client->parser, HTTP_REQUEST);
    uv_tcp_init(listening->loop, &client->tcp);
    uv_stream_t *stream = (uv_stream_t *)&client->tcp;
    if (uv_accept(listening, stream) < 0 || uv_read_start(stream, lend_input, on_read) < 0)
        drop(client);
}

static void on_sweep(uv_timer_t *timer)
{
    struct http_server *server = CONTAINER_OF(timer, struct http_server, sweep);
    uint64_t now_ms = uv_now(timer->loop);
    for (uint32_t i = server->client_count; i-- > 0;) {
        struct http_client *client = server->clients[i];
        if (now_ms - client->accepted_ms >= HTTP_DEADLINE_MS)
            drop(client);
        else if (client->state == CLIENT_WAITING && now_ms - client->asked_ms >= PATIENCE_MS)
            http_answer(client, HTTP_STATUS_SERVICE_UNAVAILABLE, "the shard is busy; try again\n");
    }
    if (server->unaccepted) {
        server->unaccepted = false;
        on_connection((uv_stream_t *)&server->listener.tcp, 0);
    }
}

int http_listen(struct http_server *server, struct net *net, const struct address *address,
                const char *flag, struct error *error)
{
    server->listener = (struct listener){.net = net};
    if (net_listen_bare(&server->listener, address, flag, on_connection, error) < 0)
        return -1;
    uv_timer_init(&net->loop, &server->sweep);
    uv_timer_start(&server->sweep, on_sweep, SWEEP_MS, SWEEP_MS);
    return 0;
}
