/* As much of an HTTP server as scrapers and probes need: GET and HEAD, one request a connection.
 * Clients are bounded in number and in time, and nothing that they send is kept but a short path.
 * Everything here runs on the thread of its loop. */
#ifndef PSD_METRICS_HTTP_H
#define PSD_METRICS_HTTP_H

#include <http_parser.h>

#include "proto/net/net.h"

#define HTTP_MAX_CLIENTS 32    /* beyond this the oldest gives way */
#define HTTP_DEADLINE_MS 10000 /* for a whole connection */

struct http_client;

/* Shared by all who are answered with it. `text` is from malloc(). */
struct http_body {
    unsigned holders;
    const char *type;
    char *text;
    size_t size;
};

struct http_server {
    /* Calls http_answer(), or leaves the client waiting for http_answer_waiting(). */
    void (*route)(struct http_server *server, struct http_client *client, const char *path);

    struct listener listener;
    uv_timer_t sweep;
    struct http_client *clients[HTTP_MAX_CLIENTS]; /* oldest first */
    uint32_t client_count;
    bool unaccepted;
    char input[16 * KIB];
};

/* The caller sets `route`, and keeps the server until net_free(). `flag` gave the address. */
int http_listen(struct http_server *server, struct net *net, const struct address *address,
                const char *flag, struct error *error);

/* Before net_stop(). */
void http_drop_clients(struct http_server *server);

/* With a line of plain text. */
void http_answer(struct http_client *client, enum http_status status, const char *line);

/* Takes the body, which is from malloc(). NULL stands for a lack of memory. */
void http_answer_waiting(struct http_server *server, struct http_body *body);

#endif
