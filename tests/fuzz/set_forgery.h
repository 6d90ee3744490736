/* Forged frames between the members of a set that are nearly right, and so get past the first
 * checks. */
#pragma once

#include "tests/fuzz/forgery.h"

/* One of the kinds that only sets use. */
enum message_type set_forgery_choose(uint8_t byte);

bool set_forgery_knows(enum message_type type);

/* As row_forgery_fit(). */
size_t set_forgery_fit(struct input *input, enum message_type type, ProtobufCMessage *header,
                       uint8_t *to);
