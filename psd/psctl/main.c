/* psctl: lists jobs, looks at one, checkpoints, exports or stops it, and drains shards. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/flags.h"
#include "psd/psctl/commands.h"
#include "psd/psctl/drain.h"
#include "psd/psctl/jobs.h"
#include "psd/psctl/listing.h"
#include "psd/psctl/status.h"
#include "psd/psctl/watch.h"
#include "psd/store/export.h"

enum verb {
    VERB_STATUS,
    VERB_JOBS,
    VERB_EXPORT,
    VERB_CHECKPOINT,
    VERB_EVICT,
    VERB_STOP,
    VERB_DRAIN,
};

struct request {
    enum verb verb;
    const char *job, *file, *secret_file;
    struct address *addresses;
    uint32_t address_count;
    struct eviction eviction;
    struct address drained;
    bool json, watch, lost;
    int64_t step; /* -1: the newest */
    struct words folders;
    struct log log;
};

static uint32_t read_worker(const struct command *command, const char *text)
{
    char *end = NULL;
    unsigned long long id = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || id > UINT32_MAX)
        flags_fail(command, "evict takes a worker's id, as psctl status shows it; not '%s'", text);
    return (uint32_t)id;
}

static void read_words(const struct command *command, struct request *request)
{
    static const char *const verbs[] = {"status", "jobs", "export", "checkpoint",
                                        "evict",  "stop", "drain",  NULL};
    const struct words *words = command->words;
    struct error error;
    if (words->count == 0)
        flags_fail(command,
                   "name a command: status, jobs, export, checkpoint, evict, stop or drain");
    int verb = flags_choose("command", words->items[0], verbs, &error);
    if (verb < 0)
        flags_fail(command, "%s", error.text);
    request->verb = (enum verb)verb;
    const char *lack = verb == VERB_EXPORT  ? "export needs the name of the file to write"
                       : verb == VERB_EVICT ? "evict needs a worker's id, as psctl status shows it"
                       : verb == VERB_DRAIN ? "drain needs a shard's address, such as host1:50000"
                                            : NULL;
    size_t expected = lack ? 2 : 1;
    if (words->count < expected)
        flags_fail(command, "%s", lack);
    if (words->count > expected)
        flags_fail(command, "%s does not take '%s'", verbs[verb], words->items[expected]);
    request->file = verb == VERB_EXPORT ? words->items[1] : NULL;
    request->eviction.worker = verb == VERB_EVICT ? read_worker(command, words->items[1]) : 0;
    if (verb == VERB_DRAIN && address_parse(&request->drained, words->items[1], &error) < 0)
        flags_fail(command, "drain: %s", error.text);
}

static void parse_request(struct request *request, int argc, char **argv)
{
    static struct words words;
    const char *servers = NULL;
    request->job = DEFAULT_JOB;
    request->step = -1;
    const struct flag flags[] = {
        {"ps", "LIST", "all shards of the job, in any order, or any live member of their set",
         .string = &servers, .rivals = {"from"}},
        {"job", "NAME", "which of their jobs (default: the one called default)",
         .string = &request->job},
        {"json", NULL, "status, jobs: print one JSON object", .boolean = &request->json,
         .variable = FLAGS_NO_VARIABLE},
        {"watch", NULL,
         "status: show it every second until Ctrl-C, with rates and the straggler. With --json, "
         "one object a line",
         .boolean = &request->watch, .variable = FLAGS_NO_VARIABLE},
        {"from", "DIR", "export: read these checkpoint folders instead of asking the shards",
         .list = &request->folders, .variable = FLAGS_NO_VARIABLE},
        {"step", "N", "export --from: the checkpoint of this step (default: the newest)",
         .integer = &request->step, .variable = FLAGS_NO_VARIABLE},
        {"lost", NULL,
         "drain: the shard is gone for good. This is your promise that psd is not running on its "
         "host: if it is only cut off, the job may go on twice",
         .boolean = &request->lost, .variable = FLAGS_NO_VARIABLE},
        {"secret-file", "FILE", "the file that psd was given, if any, or 'none'",
         .string = &request->secret_file},
        {0},
    };
    struct command command = {
        .name = "psctl",
        .usage = "COMMAND --ps LIST [FLAGS]",
        .summary =
            "Looks at a psd job, checkpoints, exports or stops it, and drains shards.\n\n"
            "Commands:\n"
            "  status       the step, each worker's rate and lag, and who is being waited for\n"
            "  jobs         every job that the shards hold, have run, or have checkpoints of\n"
            "  export FILE  write the values of one step, or the final ones, to a safetensors "
            "file\n"
            "  checkpoint   write a checkpoint now, and wait until every shard has it\n"
            "  evict ID     take a worker off the roster. It joins again when its loop goes on\n"
            "  stop         end the job after this step, and without --job also idle shards\n"
            "  drain ADDR   move every job off that shard, which then leaves its set and exits",
        .examples = "psctl status --ps host0:50000,host1:50000\n"
                    "psctl status --watch --ps host0:50000,host1:50000\n"
                    "psctl stop --job critic --ps host0:50000,host1:50000\n"
                    "psctl drain host1:50000\n"
                    "psctl drain --lost host1:50000 --ps host0:50000\n"
                    "psctl export model.safetensors --ps host0:50000,host1:50000\n"
                    "psctl export model.safetensors --from checkpoints0 checkpoints1\n",
        .flags = flags,
        .environment = true,
        .words = &words,
    };
    flags_parse_or_exit(&command, argc, argv);
    read_words(&command, request);
    request->log = (struct log){log_to_stderr, "psctl", command.log_level};
    struct error error;
    if (job_name_check(request->job, &error) < 0)
        flags_fail(&command, "--job: %s", error.text);
    if (request->json && request->verb != VERB_STATUS && request->verb != VERB_JOBS)
        flags_fail(&command, "--json belongs to status and jobs");
    if (request->watch && request->verb != VERB_STATUS)
        flags_fail(&command, "--watch belongs to status");
    if (request->folders.count > 0 && (request->verb != VERB_EXPORT || servers))
        flags_fail(&command, "--from belongs to export, and takes the place of --ps");
    if (request->step >= 0 && request->folders.count == 0)
        flags_fail(&command, "--step chooses among checkpoints, so it needs export --from");
    if (request->lost && request->verb != VERB_DRAIN)
        flags_fail(&command, "--lost belongs to drain");
    if (request->folders.count > 0)
        return;
    if (!servers && request->verb == VERB_DRAIN && !request->lost)
        servers = request->drained.text;
    if (!servers)
        flags_fail(&command, "name the shards with --ps, such as --ps host0:50000,host1:50000");
    request->addresses = address_parse_list(servers, &request->address_count, &error);
    if (!request->addresses)
        flags_fail(&command, "--ps: %s", error.text);
}

static int export_folders(const struct request *request, struct error *error)
{
    struct point point;
    if (checkpoint_export_folders(request->file, request->folders.items, request->folders.count,
                                  request->job,
                                  request->step < 0 ? EXPORT_NEWEST : (uint64_t)request->step,
                                  &request->log, &point, error) < 0)
        return -1;
    print_exported(point, request->file);
    return 0;
}

static int try_command(struct request *request, struct console *console, struct error *error)
{
    bool looks = request->verb == VERB_STATUS || request->verb == VERB_JOBS;
    do {
        if (console_settle(console, looks, error) < 0)
            return -1;
        if (looks && console->roll.charter)
            console_call_roll(console);
        if (!console_lacks_placement(console))
            console_survey(console);
    } while (console_is_behind(console));
    if (request->verb == VERB_STATUS)
        return status_show(console, request->json, error);
    if (request->verb == VERB_JOBS)
        return listing_show(console, request->json, error);
    if (console_lacks_placement(console))
        return console_check(console, error);
    if (request->verb != VERB_STOP && jobs_check_known(console, error) < 0)
        return -1;
    switch (request->verb) {
    case VERB_EXPORT:
        return command_export(console, request->file, error);
    case VERB_CHECKPOINT:
        return command_checkpoint(console, error);
    case VERB_EVICT:
        return command_evict(console, &request->eviction, error);
    default:
        return command_stop(console, error);
    }
}

static int run_command(struct request *request, struct console *console, struct error *error)
{
    if (request->watch)
        return watch_run(console, request->json, error);
    if (request->verb == VERB_DRAIN)
        return (request->lost ? drain_lost : drain_member)(console, request->drained.text, error);
    int result = try_command(request, console, error);
    while (result < 0 && request->verb != VERB_STATUS && request->verb != VERB_JOBS &&
           console_should_retry(console)) {
        log_debug(console->log, "trying again, since %s", error->text);
        result = try_command(request, console, error);
    }
    return result;
}

static int talk_to_shards(struct request *request, struct error *error)
{
    struct secret secret;
    struct console console = {
        .log = &request->log, .job = request->job, .roll.wants_lists = request->verb == VERB_JOBS};
    if (secret_open(&secret, secret_file_for(request->secret_file, request->addresses),
                    SECRET_FOR_CLIENT, &console.secret, error) < 0)
        return -1;
    int result = console_init(&console, request->addresses, request->address_count, error);
    if (result == 0)
        result = run_command(request, &console, error);
    console_close(&console);
    return result;
}

int main(int argc, char **argv)
{
    static struct request request;
    parse_request(&request, argc, argv);
    setlocale(LC_CTYPE, "C.UTF-8"); /* for the widths of names */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    struct error error;
    int result =
        request.addresses ? talk_to_shards(&request, &error) : export_folders(&request, &error);
    free(request.addresses);
    if (fflush(stdout) != 0 && errno != EPIPE && result == 0)
        result = error_set(&error, "cannot write the result: %s", strerror(errno));
    if (result < 0)
        log_error(&request.log, "%s", error.text);
    return result < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
