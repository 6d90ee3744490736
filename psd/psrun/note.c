#include "psd/psrun/note.h"

#include <stdlib.h>
#include <string.h>

json_t *note_make(const char *say, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_t *note = json_vpack_ex(NULL, 0, format, arguments);
    va_end(arguments);
    json_object_set_new(note, "say", json_string(say));
    return note;
}

void note_pass(struct channel *channel, json_t *note)
{
    char *text = json_dumps(note, JSON_COMPACT);
    /* Out of memory, the note is empty. Its reader then closes the channel, so nobody waits. */
    if (channel)
        channel_send_copy(channel, &((Pb__Launch)PB__LAUNCH__INIT).base, text ? text : "",
                          text ? strlen(text) : 0);
    free(text);
    json_decref(note);
}

void note_send_heartbeat(struct channel *channel)
{
    if (channel)
        channel_send(channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
}

json_t *note_text(const char *text)
{
    json_t *string = json_string(text);
    if (string)
        return string;
    struct error plain;
    error_format(&plain, "%s", text);
    for (char *c = plain.text; *c; c++)
        *c = (char)(*c & 0x80 ? '?' : *c);
    return json_string(plain.text);
}

int note_receive(const struct note_handler *handlers, void *owner, const struct frame *frame,
                 struct error *error)
{
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (frame->type != MESSAGE_LAUNCH)
        return frame_unexpected(frame, error);
    json_t *note = json_loadb((const char *)frame->payload, frame->payload_size, 0, NULL);
    const char *say = json_string_value(json_object_get(note, "say"));
    while (handlers->say && (!say || strcmp(handlers->say, say) != 0))
        handlers++;
    bool understood = handlers->say && handlers->handle(owner, note);
    json_decref(note);
    return understood ? 0 : error_set(error, "it does not speak as this psrun does");
}
