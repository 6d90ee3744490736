#include "libworker/core/results.h"

#include <string.h>

#define LONGEST_LIST_BYTES 200

/* The first shard whose last file is not known to be written, or NULL. */
static const struct remote *find_unsaved(const struct shard_set *shards, bool named)
{
    for (uint32_t i = 0; i < shards->count; i++) {
        const struct remote *remote = shards->listed[i];
        bool heard = remote->saved.serial == FINAL_SERIAL;
        if (remote->checkpoint_dir[0] && remote->named == named &&
            (heard ? remote->failure.text[0] : named))
            return remote;
    }
    return NULL;
}

static void describe_export(const struct client_config *config, struct error *text)
{
    struct error list = {""};
    for (uint32_t i = 0; i < config->address_count; i++)
        error_format(&list, "%s%s%s", list.text, i ? "," : "", config->addresses[i].text);
    struct shell_word servers =
        shell_word(strlen(list.text) > LONGEST_LIST_BYTES ? "LIST" : list.text);
    struct shell_word job = job_name_flag(config->job);
    error_format(text, "psctl export FILE --ps %s%s", servers.text, job.text);
    if (config->secret && config->secret->by_default)
        return;
    struct shell_word file = shell_word(config->secret ? config->secret->path : NO_SECRET);
    error_format(text, "%s --secret-file %s", text->text, file.text);
}

void results_describe_kept(const struct leaving *leaving, struct error *text)
{
    const struct shard_set *shards = &leaving->controls->shards;
    const struct remote *first = shards->listed[0];
    bool filed = first->checkpoint_dir[0] && !find_unsaved(shards, first->named);
    bool held = !leaving->stored && (leaving->config->stores || first->checkpoint_dir[0]);
    bool lack = spec_has_calls(leaving->config->spec) &&
                (leaving->parting != PARTING_UPLOADED || leaving->uploader->failure.text[0]);
    if (!leaving->member->joined ||
        (first->address.local && (!filed || leaving->config->observer)) || lack ||
        ((leaving->ended || leaving->steps->done) && !filed && !held))
        return;
    struct shell_word folder = remote_job_folder(first, leaving->member->point.job);
    struct shell_word job = job_name_flag(leaving->config->job);
    if (first->address.local) {
        error_format(text,
                     "an embedded shard ends with its process. It leaves the job's tables in a "
                     "checkpoint, which later jobs may prune, so save the model with: psctl export "
                     "FILE --from %s%s",
                     folder.text, job.text);
        return;
    }
    describe_export(leaving->config, text);
    error_prepend(text, "the shards keep the job's values, so save them with");
    if (!filed)
        return;
    error_format(text,
                 "%s; or once they have exited or taken another job, with: psctl export FILE "
                 "--from %s%s%s",
                 text->text, folder.text, job.text,
                 shards->count > 1 ? " (and any other shard's folder)" : "");
}

/* The shards have only what a worker has uploaded. */
static int judge_parting(const struct leaving *leaving, bool *unstored, struct error *error)
{
    bool needless =
        leaving->ended && (!leaving->missed_file ||
                           !holding_has_end(leaving->steps->holding, leaving->requests->last));
    const char *failure = leaving->uploader->failure.text;
    if (!leaving->controls->shards.listed[0]->named || needless || leaving->released)
        return LW_OK;
    error_format(error, "the shards lack the job's last state (%s), so save it from this worker",
                 *failure ? failure : "they were lost");
    *unstored = true;
    return LW_EUNSTORED;
}

int results_judge(const struct leaving *leaving, bool *unstored, struct error *error)
{
    const struct client_config *config = leaving->config;
    if (config->seat.world)
        return LW_OK;
    if (spec_is_held(config->spec) &&
        !(leaving->saw_end && holding_has_end(leaving->steps->holding, leaving->requests->last)))
        return judge_parting(leaving, unstored, error);
    const struct remote *named = find_unsaved(&leaving->controls->shards, true);
    const struct remote *unsaved = named ? named : find_unsaved(&leaving->controls->shards, false);
    bool stored =
        leaving->stored && config->spec->n_tables == 0; /* rows are not a worker's to save */
    if (!leaving->saw_end || config->observer || !unsaved || (!named && stored))
        return LW_OK;
    bool heard = unsaved->saved.serial == FINAL_SERIAL;
    struct error export;
    struct shell_word job = job_name_flag(config->job);
    describe_export(config, &export);
    error_format(error, "the last checkpoint failed on %s: %.300s", unsaved->address.text,
                 heard ? unsaved->failure.text : "it was lost before it had written its part");
    if (heard && !stored && !leaving->uploader->failure.text[0])
        error_format(error,
                     "%s. The shards keep the final values: make room and run psctl checkpoint%s, "
                     "or save them with: %s",
                     error->text, job.text, export.text);
    if (!named && !*unstored)
        log_warning(config->log, "%s", error->text);
    *unstored = true;
    return named ? LW_EUNSTORED : LW_OK;
}
