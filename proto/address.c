#include "proto/address.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/bounds.h"

#define MAX_LOCAL_NAME_BYTES 64

static int parse_port(struct address *address, const char *digits, struct error *error)
{
    char *end = NULL;
    unsigned long port = strtoul(digits, &end, 10);
    if (!isdigit((unsigned char)*digits) || *end || port > UINT16_MAX)
        return error_set(error, "the port of '%s' must be a number up to 65535", address->text);
    address->port = (uint16_t)port;
    return 0;
}

static int split(struct address *address, struct error *error)
{
    const char *text = address->text;
    if (*text == '@' && text[1] && strlen(text) <= MAX_LOCAL_NAME_BYTES) {
        address->local = true;
        memcpy(address->host, text + 1, strlen(text + 1));
        return 0;
    }
    if (strstr(text, "://"))
        return error_set(error, "'%s' is a URL; write host:port", text);
    if (strpbrk(text, " \t\n;"))
        return error_set(error, "'%s' is no address; separate addresses with commas", text);
    const char *colon = strrchr(text, ':');
    if (!colon || text[strlen(text) - 1] == ']')
        return error_set(error, "'%s' has no port; write host:port, or :port for this host", text);
    size_t length = (size_t)(colon - text);
    if (*text == '[' && length > 2 && colon[-1] == ']')
        memcpy(address->host, text + 1, length - 2);
    else if (strcspn(text, ":[]") < length)
        return error_set(error, "'%s' is no address; write an IPv6 address as [::1]:50000", text);
    else
        memcpy(address->host, text, length);
    return parse_port(address, colon + 1, error);
}

static int parse_span(struct address *address, const char *text, size_t length, struct error *error)
{
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    for (; length > 0 && isspace((unsigned char)*text); length--)
        text++;
    *address = (struct address){0};
    if (length == 0)
        return error_set(error, "an address is empty; write host:port");
    if (length >= ADDRESS_BYTES)
        return error_set(error, "the address '%.40s...' is too long", text);
    memcpy(address->text, text, length);
    return split(address, error);
}

int address_parse(struct address *address, const char *text, struct error *error)
{
    return parse_span(address, text, strlen(text), error);
}

static int parse_items(struct address *list, uint32_t *count, const char *text, struct error *error)
{
    /* A script that appends "host:port," for each host leaves a comma at the end. */
    for (*count = 0; *count == 0 || text[strspn(text, " \t\r\n")]; ++*count) {
        if (*count == MAX_SHARDS)
            return error_set(error, "the list names more than %d shards", MAX_SHARDS);
        struct address *address = &list[*count];
        size_t length = strcspn(text, ",");
        if (parse_span(address, text, length, error) < 0)
            return -1;
        if (!address->local && address->port == 0)
            return error_set(error, "'%s' has port 0; use the port that psd logs", address->text);
        for (uint32_t i = 0; i < *count; i++) {
            if (strcmp(list[i].text, address->text) == 0)
                return error_set(error, "%s is listed twice; list each shard once", address->text);
        }
        text += length + (text[length] == ',');
    }
    return 0;
}

struct address *address_parse_list(const char *text, uint32_t *count, struct error *error)
{
    size_t room = 1;
    for (const char *c = text; *c && room < MAX_SHARDS; c++)
        room += *c == ',';
    struct address *list = calloc(room, sizeof *list);
    if (list ? parse_items(list, count, text, error) < 0 : error_set(error, "out of memory")) {
        free(list);
        return NULL;
    }
    return list;
}

static bool is_loopback(const char *text)
{
    return strncmp(text, "localhost:", 10) == 0 || strncmp(text, "127.", 4) == 0 ||
           strncmp(text, "[::1]:", 6) == 0 || text[0] == ':';
}

const char *address_seen_from(const char *text, const char *peer, char room[ADDRESS_BYTES])
{
    const char *port = strrchr(text, ':'), *peer_port = strrchr(peer, ':');
    if (!is_loopback(text) || is_loopback(peer) || !port || !peer_port)
        return text;
    snprintf(room, ADDRESS_BYTES, "%.*s%s", (int)(peer_port - peer), peer, port);
    return room;
}
