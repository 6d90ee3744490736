/* Hands each frame of a session to the parts of the job that it concerns. */
#pragma once

#include "psd/job/parts.h"

/* Any but Jobs, Found and Stop, which need more than the parts. */
int hearing_receive(struct job_parts *parts, struct session *session, const struct frame *frame,
                    struct error *error);
