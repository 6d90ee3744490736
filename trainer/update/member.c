#include "trainer/update/member.h"

#include <string.h>

#define WAIT_MS 100

bool member_again(const struct update *update, int result)
{
    return result == LW_EAGAIN && !update->options.give_up();
}

int member_check(const struct update *update, int result, struct error *error)
{
    if (result == LW_EAGAIN)
        return error_set(error, "interrupted while waiting for the shards");
    return result < 0 ? error_set(error, "%s", lw_error(update->worker)) : result;
}

int member_create(struct update *update, const struct update *host, struct error *error)
{
    lw_options job = update->options.job;
    job.wait_ms = WAIT_MS;
    if (host)
        job.servers = lw_embedded_address(host->worker);
    update->worker = lw_create(&job);
    if (!update->worker)
        return error_set(error, "out of memory");
    int result = lw_set_trace(update->worker, update->options.trace);
    if (result >= 0 && update->options.will_store)
        result = lw_will_store(update->worker);
    const struct job_setting *settings = update->options.settings;
    for (int i = 0; i < update->options.setting_count && result >= 0; i++)
        result = lw_declare_setting(update->worker, settings[i].name, settings[i].value);
    return member_check(update, result, error);
}

/* libworker names the difference, but knows no flag that would mend it. */
static int explain_other_home(const struct update *update, struct error *error)
{
    if (update->options.job.observer)
        return error_set(error, "--eval cannot follow this job, since its workers hold the values "
                                "(distributed_all_reduce); get them with psctl export FILE, and "
                                "run --eval --init-from FILE");
    return error_set(error, "%s. To match it, %s --variable-update distributed_all_reduce",
                     error->text, update->home->on_devices ? "drop" : "add");
}

int member_join(struct update *update, struct error *error)
{
    int result;
    do {
        result = lw_join(update->worker);
    } while (member_again(update, result));
    if (member_check(update, result, error) >= 0)
        return 0;
    bool other_home = result == LW_EREFUSED && strstr(error->text, "the update runs on the");
    return other_home ? explain_other_home(update, error) : -1;
}

int member_judge_finish(const struct update *update, int result, struct error *error)
{
    if (member_check(update, result, error) < 0)
        return result == LW_EUNSTORED ? UPDATE_UNSTORED : -1;
    lw_stats stats = LW_STATS_INIT;
    lw_get_stats(update->worker, &stats);
    if (!stats.unstored)
        return 0;
    const char *kept = lw_kept(update->worker);
    error_format(error, "the job's last checkpoint failed, and no worker saved the model%s%s",
                 kept ? "; " : "", kept ? kept : "");
    return UPDATE_UNSTORED;
}
