#include "trainer/data/example.h"

#include <string.h>

#include "trainer/data/files.h"

enum wire_type {
    WIRE_VARINT = 0,
    WIRE_FIXED64 = 1,
    WIRE_BYTES = 2,
    WIRE_FIXED32 = 5,
};

/* Field numbers of TensorFlow's example.proto and feature.proto. */
enum {
    EXAMPLE_FEATURES = 1,
    FEATURES_ENTRY = 1,
    ENTRY_KEY = 1,
    ENTRY_FEATURE = 2,
    FEATURE_BYTES_LIST = 1,
    FEATURE_INT64_LIST = 3,
    LIST_VALUE = 1,
};

/* What is left to read of a message or a field. */
struct range {
    uint64_t at, end;
};

struct parser {
    struct window *window;
    struct error *error;
    bool failed; /* once set, every search finds nothing */
    bool has_image, has_label;
};

const uint8_t *window_read(struct window *window, uint64_t offset, size_t size, struct error *error)
{
    if (offset < window->start || offset + size > window->end) {
        size_t length = min_u64(sizeof window->bytes, window->file_bytes - offset);
        window->start = window->end = offset;
        if (file_read(window->fd, window->path, offset, window->bytes, length, error) < 0)
            return NULL;
        window->end += length;
    }
    return window->bytes + (offset - window->start);
}

static bool malformed(struct parser *parser)
{
    error_format(parser->error, "it is not a tf.train.Example");
    parser->failed = true;
    return false;
}

static const uint8_t *peek(struct parser *parser, uint64_t offset, size_t size)
{
    const uint8_t *bytes = window_read(parser->window, offset, size, parser->error);
    parser->failed |= !bytes;
    return bytes;
}

static bool read_varint(struct parser *parser, struct range *range, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; shift < 64 && range->at < range->end; shift += 7) {
        const uint8_t *byte = peek(parser, range->at++, 1);
        if (!byte)
            return false;
        *value |= (uint64_t)(*byte & 0x7F) << shift;
        if (*byte < 0x80)
            return true;
    }
    return malformed(parser);
}

/* Steps `message` past its next field with this number, and gives that field's contents. Those of
 * a lone number are its varint, and so read like a packed list of one. */
static bool find(struct parser *parser, struct range *message, uint64_t number, struct range *field)
{
    uint64_t tag;
    while (!parser->failed && message->at < message->end && read_varint(parser, message, &tag)) {
        uint64_t type = tag & 7;
        uint64_t start = message->at;
        uint64_t length = type == WIRE_FIXED64 ? 8 : 4;
        if (type == WIRE_VARINT || type == WIRE_BYTES) {
            if (!read_varint(parser, message, &length))
                return false;
        } else if (type != WIRE_FIXED32 && type != WIRE_FIXED64) {
            return malformed(parser);
        }
        if (type != WIRE_VARINT) {
            if (length > message->end - message->at)
                return malformed(parser);
            start = message->at;
            message->at += length;
        }
        *field = (struct range){start, message->at};
        if (tag >> 3 == number)
            return true;
    }
    return false;
}

static bool find_first(struct parser *parser, struct range message, uint64_t number,
                       struct range *field)
{
    return find(parser, &message, number, field);
}

static bool key_is(struct parser *parser, struct range key, const char *name)
{
    size_t length = strlen(name);
    const uint8_t *bytes = key.end - key.at == length ? peek(parser, key.at, length) : NULL;
    return bytes && memcmp(bytes, name, length) == 0;
}

static bool first_value(struct parser *parser, struct range entry, uint64_t list_kind,
                        struct range *value)
{
    struct range feature;
    struct range list;
    return find_first(parser, entry, ENTRY_FEATURE, &feature) &&
           find_first(parser, feature, list_kind, &list) &&
           find_first(parser, list, LIST_VALUE, value);
}

/* The short keys are those of TensorFlow Datasets. */
static void parse_entry(struct parser *parser, struct range entry, struct example *example)
{
    struct range key;
    struct range value;
    uint64_t label;
    if (!find_first(parser, entry, ENTRY_KEY, &key))
        return;
    if (key_is(parser, key, "image/encoded") ||
        (!parser->has_image && key_is(parser, key, "image"))) {
        if (first_value(parser, entry, FEATURE_BYTES_LIST, &value)) {
            example->image_at = value.at;
            example->image_end = value.end;
            parser->has_image = true;
        }
    } else if (key_is(parser, key, "image/class/label") ||
               (!parser->has_label && key_is(parser, key, "label"))) {
        if (first_value(parser, entry, FEATURE_INT64_LIST, &value) && value.at < value.end &&
            read_varint(parser, &value, &label)) {
            example->label = (int64_t)label;
            parser->has_label = true;
        }
    }
}

int example_parse(struct window *window, uint64_t at, uint64_t end, struct example *example,
                  struct error *error)
{
    struct parser parser = {.window = window, .error = error};
    struct range message = {at, end};
    struct range features;
    struct range entry;
    while (find(&parser, &message, EXAMPLE_FEATURES, &features))
        while (find(&parser, &features, FEATURES_ENTRY, &entry))
            parse_entry(&parser, entry, example);
    if (parser.failed)
        return -1;
    if (!parser.has_image)
        return error_set(error, "it has no JPEG or PNG bytes under the key image/encoded");
    if (!parser.has_label)
        return error_set(error, "it has no integer under the key image/class/label");
    return 0;
}
