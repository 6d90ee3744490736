#include "psd/store/place.h"

#include <unistd.h>

#include "proto/job_name.h"
#include "psd/store/state_folder.h"

struct folder place_root(const struct place *place, uint64_t job)
{
    return place->named ? folder_of_name(place->path, DEFAULT_JOB) : folder_of_id(place->path, job);
}

struct folder place_folder(const struct place *place, const char *name, uint64_t job)
{
    return folder_of_name(place_root(place, job).path, name);
}

static void note_pruned(void *context, uint64_t job)
{
    struct prunings *pruned = context;
    if (pruned->count < TOLD_PRUNINGS)
        pruned->jobs[pruned->count++] = job;
}

int place_hold(const struct place *place, struct hold *hold, const char *name, uint64_t job,
               struct prunings *pruned, struct error *error)
{
    struct folder folder = place_folder(place, name, job);
    if ((hold->job == job && access(folder.path, F_OK) == 0) ||
        (place->named && (job_name_is_default(name) || access(place->path, F_OK) < 0)))
        return 0;
    place_release(place, hold, true);
    if (!place->named) {
        hold->fd = state_folder_hold(place->path, name, job, error);
        if (pruned)
            state_folder_prune(place->path, place->log, note_pruned, pruned);
        if (hold->fd < 0)
            return -1;
    }
    hold->job = job;
    return checkpoint_prepare(folder.path, error);
}

void place_release(const struct place *place, struct hold *hold, bool finished)
{
    if (hold->job && !place->named && finished)
        state_folder_release(place->path, hold->job, hold->fd);
    else if (hold->job && !place->named)
        close(hold->fd);
    hold->job = 0;
}
