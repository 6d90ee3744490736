/* libevent's HTTP server, with what it lacks: bounds on the number of clients and on a connection's
 * whole time. Everything here runs on the thread of its loop. */
#pragma once

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <stdbool.h>

#define HTTP_MAX_CLIENTS 32

struct http {
    struct evhttp *server;
    struct evconnlistener *listener;
    struct event *sweep;
    struct http_client {
        struct bufferevent *stream;     /* NULL in a free place */
        struct evhttp_request *waiting; /* for http_answer_waiting() */
        uint64_t accepted_ns, asked_ns, received_bytes;
    } clients[HTTP_MAX_CLIENTS];
};

/* Takes the listening socket. `route` answers each request, or puts it off. Fails only for a lack
 * of memory. Call http_close() whatever the result. */
bool http_open(struct http *http, struct event_base *loop, int fd,
               void (*route)(struct evhttp_request *, void *), void *context);
void http_close(struct http *http);

/* With a line of plain text. */
void http_answer(struct evhttp_request *request, int status, const char *line);

/* The request waits for http_answer_waiting(), or gets a 503 in the end. */
void http_put_off(struct http *http, struct evhttp_request *request);

/* All share the bytes of `body`. */
void http_answer_waiting(struct http *http, const char *type, struct evbuffer *body);
