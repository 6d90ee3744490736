#include "psd/psctl/members.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "psd/psctl/fields.h"

#define NAMED_JOBS 5
#define SILENT_MS 2000

/* ---- JSON */

static json_t *address_of(const Pb__Charter *charter, uint64_t id)
{
    const Pb__Member *member = charter_member(charter, id);
    return member ? text_of(member->address) : json_null();
}

static json_t *describe_parts(const Pb__Charter *charter, Pb__Holders *const *parts, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_pack("{s:o, s:o, s:o}", "owner",
                                              address_of(charter, parts[i]->owner), "copy",
                                              address_of(charter, parts[i]->copy), "lost_at",
                                              text_or_null(parts[i]->lost_at)));
    return list;
}

/* A member that has joined since knows only a part of that time. Negative if none holds anything
 * of the job: a name gets a placement when it is only asked about. */
static double exposure_of(const struct roll *roll, const char *job)
{
    double seconds = -1;
    EACH_INFORMANT(informant, roll)
    {
        for (size_t i = 0; informant_is_member(informant) && i < informant->report->n_exposures;
             i++) {
            const Pb__SetReport__Exposure *exposure = informant->report->exposures[i];
            if (strcmp(exposure->job, job) == 0 && (double)exposure->since_ms / 1000 > seconds)
                seconds = (double)exposure->since_ms / 1000;
        }
    }
    return seconds;
}

static json_t *describe_placement(const struct roll *roll, const Pb__Placement *placement)
{
    const Pb__Charter *charter = roll->charter;
    uint32_t exposed = placement_count_exposed(charter, placement), vacant = 0;
    for (size_t i = 0; i < placement->n_parts; i++)
        vacant += !placement->parts[i]->owner;
    double seconds = exposure_of(roll, placement->job);
    exposed = seconds < 0 ? vacant : exposed;
    return json_pack(
        "{s:o, s:o, s:i, s:i, s:o, s:o, s:i, s:o}", "name", text_of(placement->job), "parts",
        describe_parts(charter, placement->parts, placement->n_parts), "single_parts",
        (int)(exposed - vacant), "vacant_parts", (int)vacant, "exposed_seconds",
        exposed ? json_real(seconds < 0 ? 0 : seconds) : json_null(), "building",
        placement->next_id ? describe_parts(charter, placement->next, placement->n_next)
                           : json_null(),
        "build_failures", (int)placement->failures, "build_failure",
        text_or_null(placement->failure));
}

static json_t *list_parts(const Pb__Placement *placement, uint64_t member, bool owned)
{
    json_t *list = json_array();
    for (size_t i = 0; placement && i < placement->n_parts; i++) {
        if ((owned ? placement->parts[i]->owner : placement->parts[i]->copy) == member)
            json_array_append_new(list, json_integer((json_int_t)i));
    }
    return list;
}

static json_t *describe_member(const struct roll *roll, const Pb__Member *member,
                               const Pb__Placement *placement)
{
    const struct informant *informant = roll_find(roll, member);
    const Pb__SetReport *report = informant ? informant->report : NULL;
    const char *loss = report ? "another psd answers there" : informant ? informant->loss.text : "";
    report = report && report->self == member->id ? report : NULL;
    uint64_t silent_ms = roll_silence_ms(roll, member->id);
    const char *state = silent_ms >= SILENT_MS ? "silent"
                        : !report              ? "unreachable"
                        : member->draining     ? "draining"
                                               : "up";
    return json_pack("{s:o, s:s, s:b, s:f, s:o, s:o, s:o, s:o, s:o, s:o}", "address",
                     text_of(member->address), "state", state, "draining", member->draining,
                     "silent_seconds", (double)silent_ms / 1000, "owns",
                     list_parts(placement, member->id, true), "copies",
                     list_parts(placement, member->id, false), "copy_bytes",
                     number_or_null(report ? report->copy_bytes : 0, report != NULL), "take_overs",
                     number_or_null(report ? report->take_overs : 0, report != NULL), "moves",
                     number_or_null(report ? report->moves : 0, report != NULL), "error",
                     text_or_null(report ? "" : loss));
}

json_t *members_describe(const struct roll *roll, const char *job)
{
    const Pb__Charter *charter = roll->charter;
    json_t *members = json_array(), *absent = json_array(), *jobs = json_array();
    for (size_t i = 0; i < charter->n_members; i++)
        json_array_append_new(
            members, describe_member(roll, charter->members[i], charter_job(charter, job)));
    for (size_t i = 0; i < charter->n_absent; i++)
        json_array_append_new(absent, text_of(charter->absent[i]));
    for (size_t i = 0; i < charter->n_jobs; i++)
        json_array_append_new(jobs, describe_placement(roll, charter->jobs[i]));
    const char *trouble = roll_trouble(roll);
    return json_pack(
        "{s:o, s:I, s:i, s:o, s:o, s:o, s:o}", "id", json_sprintf("%016" PRIx64, charter->set),
        "epoch", (json_int_t)charter->epoch, "copies", (int)charter->copies, "trouble",
        text_or_null(trouble ? trouble : ""), "members", members, "absent", absent, "jobs", jobs);
}

/* ---- Text */

static bool is_notable(const json_t *job)
{
    return known_at(job, "exposed_seconds") || string_at(job, "build_failure") ||
           json_is_array(json_object_get(job, "building"));
}

static void summarize_job(const json_t *job, void (*put)(void *, const char *), void *context)
{
    const json_t *parts = json_object_get(job, "parts"), *next = json_object_get(job, "building");
    struct shell_word name = shell_word(string_at(job, "name"));
    static const char *const kinds[][2] = {{"No copy", "vacant_parts"},
                                           {"One copy", "single_parts"}};
    struct error line;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        error_format(&line, "%s: %lld of %zu part%s of the job %s, for ", kinds[i][0],
                     integer_at(job, kinds[i][1]), json_array_size(parts),
                     plural(json_array_size(parts)), name.text);
        append_duration(&line, real_at(job, "exposed_seconds"));
        if (integer_at(job, kinds[i][1]) > 0)
            put(context, line.text);
    }
    error_format(&line, "Building: the job %s in %zu part%s, on", name.text, json_array_size(next),
                 plural(json_array_size(next)));
    for (size_t i = 0; i < json_array_size(next) && i < NAMED_JOBS; i++)
        error_append(&line, "%s %s", i ? "," : "", string_at(json_array_get(next, i), "owner"));
    if (json_array_size(next) > NAMED_JOBS)
        error_append(&line, " and %zu more", json_array_size(next) - NAMED_JOBS);
    if (json_is_array(next))
        put(context, line.text);
    if (!string_at(job, "build_failure"))
        return;
    error_format(&line, "Build failed: the job %s, %lld time%s: %s", name.text,
                 integer_at(job, "build_failures"),
                 plural((uint64_t)integer_at(job, "build_failures")),
                 string_at(job, "build_failure"));
    put(context, line.text);
}

void members_summarize(const json_t *set, void (*put)(void *context, const char *line),
                       void *context)
{
    const json_t *jobs = json_object_get(set, "jobs");
    size_t count = json_array_size(json_object_get(set, "members")), notable = 0;
    struct error line;
    error_format(&line, "Set: %zu member%s, %lld cop%s of each part", count, plural(count),
                 integer_at(set, "copies"), integer_at(set, "copies") == 1 ? "y" : "ies");
    put(context, line.text);
    if (string_at(set, "trouble")) {
        error_format(&line, "Trouble: the set waits for %s", string_at(set, "trouble"));
        put(context, line.text);
    }
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        if (is_notable(json_array_get(jobs, i)) && notable++ < NAMED_JOBS)
            summarize_job(json_array_get(jobs, i), put, context);
    }
    error_format(&line, "The same goes for %zu more jobs, which --json lists",
                 notable - NAMED_JOBS);
    if (notable > NAMED_JOBS)
        put(context, line.text);
}

static struct error join_parts(const json_t *list)
{
    struct error text = {""};
    for (size_t i = 0; i < json_array_size(list); i++)
        error_append(&text, "%s%lld", i ? "," : "", json_integer_value(json_array_get(list, i)));
    if (!text.text[0])
        error_format(&text, "-");
    return text;
}

void members_print(const json_t *set)
{
    const json_t *members = json_object_get(set, "members"),
                 *absent = json_object_get(set, "absent");
    printf("\n%-28s %-11s %6s %6s %13s\n", "member", "state", "owns", "copies", "MiB of copies");
    for (size_t i = 0; i < json_array_size(members); i++) {
        const json_t *member = json_array_get(members, i);
        printf("%-28s %-11s %6s %6s", string_at(member, "address"), string_at(member, "state"),
               join_parts(json_object_get(member, "owns")).text,
               join_parts(json_object_get(member, "copies")).text);
        if (known_at(member, "copy_bytes"))
            printf(" %13.1f", real_at(member, "copy_bytes") / MIB);
        else
            printf(" %13s", "-");
        if (real_at(member, "silent_seconds") >= SILENT_MS / 1000.0)
            printf("  for %.0f s", real_at(member, "silent_seconds"));
        else if (string_at(member, "error"))
            printf("  %s", string_at(member, "error"));
        putchar('\n');
    }
    for (size_t i = 0; i < json_array_size(absent); i++)
        printf("%-28s absent\n", json_string_value(json_array_get(absent, i)));
}
