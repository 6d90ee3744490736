/* What becomes of the job's final values: telling the shards that they are stored, learning how the
 * last checkpoint went, and telling the caller where to find them. */
#include <string.h>

#include "libworker/core/client_state.h"
#include "proto/base/text.h"

#define LONGEST_LIST_BYTES 200

bool results_are_stored(const struct client *client)
{
    return client->config.stores && client->finishing && !(client->done && client->stale);
}

/* A worker that finished early has the final values only if the job ended with it. */
void results_tell_stored(struct client *client)
{
    if (!results_are_stored(client) || client->stored || !client->member.end_told ||
        !(client->done || client->member.named.step == client->last.step))
        return;
    client->stored = true;
    shard_set_send_stored(&client->shards, client->last);
}

bool results_are_awaited(const struct client *client)
{
    for (uint32_t i = 0; i < client->shards.count && client->member.end_told; i++) {
        const struct remote *remote = &client->controls[i].remote;
        if (remote->channel && remote->saved.serial != FINAL_SERIAL)
            return true;
    }
    return false;
}

/* The first shard whose last file is not known to be written, or NULL. */
static const struct remote *find_unsaved(const struct client *client, bool named)
{
    for (uint32_t i = 0; i < client->shards.count; i++) {
        const struct remote *remote = &client->controls[i].remote;
        bool heard = remote->saved.serial == FINAL_SERIAL;
        if (remote->checkpoint_dir[0] && remote->named == named &&
            (heard ? remote->failure.text[0] : named))
            return remote;
    }
    return NULL;
}

static struct error list_shards(const struct client *client)
{
    struct error list = {""};
    for (uint32_t i = 0; i < client->shards.count; i++)
        error_format(&list, "%s%s%s", list.text, i ? "," : "",
                     client->controls[i].remote.address.text);
    return list;
}

static void describe_export(const struct client *client, struct error *text)
{
    const struct secret *secret = client->config.secret;
    struct error list = list_shards(client);
    struct shell_word servers =
        shell_word(strlen(list.text) > LONGEST_LIST_BYTES ? "LIST" : list.text);
    error_format(text, "psctl export FILE --ps %s", servers.text);
    if (secret && secret->by_default)
        return;
    struct shell_word file = shell_word(secret ? secret->path : NO_SECRET);
    error_format(text, "%s --secret-file %s", text->text, file.text);
}

void client_kept(const struct client *client, struct error *text)
{
    const struct remote *first = &client->controls[0].remote;
    bool filed = first->checkpoint_dir[0] && !find_unsaved(client, first->named);
    bool held = !client->stored && (client->config.stores || first->checkpoint_dir[0]);
    if (!client->joined || first->address.local ||
        ((client->ended || client->done) && !filed && !held))
        return;
    describe_export(client, text);
    error_prepend(text, "the shards keep the job's values, so save them with");
    if (!filed)
        return;
    struct shell_word folder = remote_job_folder(first, client->point.job);
    error_format(
        text,
        "%s; or once they have exited or taken another job, with: psctl export FILE --from %s%s",
        text->text, folder.text, client->shards.count > 1 ? " (and any other shard's folder)" : "");
}

int results_judge(struct client *client, struct error *error)
{
    if (!client->saw_end || client->config.observer)
        return LW_OK;
    const struct remote *named = find_unsaved(client, true);
    const struct remote *unsaved = named ? named : find_unsaved(client, false);
    if (!unsaved || (!named && client->stored))
        return LW_OK;
    bool heard = unsaved->saved.serial == FINAL_SERIAL;
    struct error export;
    describe_export(client, &export);
    error_format(error, "the last checkpoint failed on %s: %.300s", unsaved->address.text,
                 heard ? unsaved->failure.text : "it was lost before it had written its part");
    if (heard && !client->stored)
        error_format(error,
                     "%s. The shards keep the final values: make room and run psctl checkpoint, or "
                     "save them with: %s",
                     error->text, export.text);
    bool first = !client->stats.unstored;
    client->stats.unstored = 1;
    if (!named && first)
        log_warning(client->log, "%s", error->text);
    return named ? LW_EUNSTORED : LW_OK;
}
