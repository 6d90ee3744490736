/* Staying in the job, and in the step, while a part's copy takes over. The worker attaches there
 * under its id, carries the news that the copy has missed, and asks again for whatever has not
 * come. */
#pragma once

#include "libworker/core/leaving.h"
#include "libworker/core/links.h"

struct mending {
    struct controls *controls;
    struct links *links;
    struct requests *requests;
    struct leaving *leaving;
};

/* The part's owner, old or new, has sent its Welcome. */
void mending_resume(struct mending *mending, struct control *control);

/* And its Attached. */
void mending_finish(struct mending *mending, struct control *control);
