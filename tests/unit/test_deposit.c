/* Deposits between the folders of two shards, on real loopback sockets. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "proto/job_name.h"
#include "psd/depositor.h"
#include "psd/depository.h"
#include "psd/store/export.h"
#include "psd/store/row_file.h"
#include "psd/store/state_folder.h"
#include "tests/unit/stored_tables.h"
#include "tests/unit/testing.h"

#define JOB 7
#define KEYS 60000 /* so that a row file has several blocks */
#define BATCH 1000

static struct error error, outcome, logged;
static struct row_memory memory = {.limit_bytes = GIB};

static void keep_line(void *context UNUSED, int level UNUSED, const char *line)
{
    error_format(&logged, "%s", line);
}

static const struct log keeper = {keep_line, NULL, LOG_WARNING};

static struct {
    struct net net;
    struct listener listener;
    struct place place;
    struct depository depository;
    struct shelves *shelves;
    struct row_chain chain;
    bool done, deaf;
    unsigned stored, pruned;
    void (*meddle)(void); /* between two events */
} rig;

static void count_stored(struct depository *depository UNUSED, const char *name UNUSED,
                         const struct part_file *file)
{
    assert_false(rig.done);
    assert_true(file->part.point.position == 64 * file->part.point.step && file->job_size > 0);
    rig.stored++;
}

static void count_pruned(struct depository *depository UNUSED, const struct prunings *pruned)
{
    rig.pruned += pruned->count;
}

static int admit(void *channel, const struct frame *frame, struct error *failure UNUSED)
{
    if (!rig.deaf)
        depository_admit(&rig.depository, channel, frame->header);
    return 0;
}

static void ignore_loss(void *owner UNUSED, enum loss loss UNUSED, const char *reason UNUSED)
{
}

static void accept_channel(struct listener *listener UNUSED, struct channel *channel)
{
    static const struct channel_handler handler = {.receive = admit, .lost = ignore_loss};
    channel_start(channel, SIDE_SERVER, NULL, &handler, channel);
}

static struct part part_of(uint64_t step)
{
    return part_at((struct point){JOB, 1, step, 64 * step}, 0, 1);
}

static int set_up(void **state)
{
    struct address address;
    memset(&rig, 0, sizeof rig);
    rig.listener = (struct listener){.net = &rig.net, .accepted = accept_channel};
    rig.place = (struct place){"theirs", true, &keeper};
    rig.depository =
        (struct depository){&rig.net,     &rig.place,   20000,
                            count_stored, count_pruned, .sweeping = PTHREAD_RWLOCK_INITIALIZER};
    struct tensors *tensors = stored_tables_create(part_of(0), &error);
    rig.shelves = shelves_create(&(struct shelf_config){tensors->job.spec, .memory = &memory}, 1);
    tensors_destroy(tensors);
    if (scratch_enter(state) < 0 || mkdir("ours", 0700) < 0 || mkdir("theirs", 0700) < 0 ||
        net_init(&rig.net, &error) < 0 || address_parse(&address, "127.0.0.1:0", &error) < 0)
        return -1;
    return net_listen(&rig.listener, &address, &error);
}

static int tear_down(void **state)
{
    shelves_destroy(rig.shelves);
    net_stop(&rig.net);
    net_free(&rig.net);
    return scratch_leave(state);
}

#define rig_test(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

/* Changes so many rows, and adds a file to the chain. */
static void save(uint64_t step, uint32_t keys)
{
    struct shelf *shelf = rig.shelves->each[0];
    static uint64_t hashes[KEYS];
    static float gradients[KEYS * STORED_WIDTH];
    for (size_t i = 0; i < keys; i++) {
        hashes[i] = key_hash((int64_t)i);
        gradients[STORED_WIDTH * i] = (float)(i + step);
    }
    union tuning tuning = usual_tuning(OPTIMIZER_SGD);
    struct row_term term = {hashes, gradients, keys, 1};
    shelf_update(shelf, &(struct row_update){PLAIN, step - 1, &tuning, &term, 1, 1, NULL});
    struct tensors *tensors = stored_tables_create(part_of(step), &error);
    uint64_t base = rig.chain.count ? rig.chain.links[rig.chain.count - 1].step : 0;
    struct cut *cut = shelf_cut(shelf, (struct cut_options){step, .base = base});
    struct row_save rows = {{1, .each = {cut}}, rig.chain};
    assert_int_equal(checkpoint_write_rows("ours", tensors, &rows, &error), 0);
    checkpoint_tidy("ours", tensors->part);
    rig.chain = rows.chain;
    tensors_destroy(tensors);
}

static void on_done(void *context UNUSED, const char *failure)
{
    error_format(&outcome, "%s", failure ? failure : "");
    rig.done = true;
}

static struct deposit_order order_of(uint64_t step)
{
    struct deposit_order order = {
        &rig.net,    NULL,     20000,          &keeper, rig.listener.address,
        DEFAULT_JOB, {"ours"}, .done = on_done};
    assert_int_equal(bundle_describe(&order.bundle, "ours", part_of(step), &error), 0);
    return order;
}

/* Returns the bytes that went over the wire. */
static uint64_t carry_out(struct deposit_order order)
{
    uint64_t before = rig.net.bytes_sent;
    rig.done = false;
    assert_int_equal(depositor_start(&order, &error), 0);
    net_leave(&rig.net);
    while (!rig.done || !LIST_EMPTY(&rig.depository.open)) {
        uv_run(&rig.net.loop, UV_RUN_ONCE);
        if (rig.meddle)
            rig.meddle();
    }
    return rig.net.bytes_sent - before;
}

static size_t count_files(const char *pattern)
{
    glob_t found;
    size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static void assert_same(const char *one, const char *other)
{
    FILE *files[] = {fopen(one, "r"), fopen(other, "r")};
    assert_true(files[0] && files[1]);
    int a = 0, b = 0;
    while (a == b && a != EOF) {
        a = getc_unlocked(files[0]);
        b = getc_unlocked(files[1]);
    }
    fclose(files[0]);
    fclose(files[1]);
    assert_int_equal(a, b);
}

static void assert_arrived(const char *folder, uint64_t step)
{
    struct part part = part_of(step);
    assert_string_equal(outcome.text, "");
    assert_same(part_path("ours", part).text, part_path(folder, part).text);
    for (uint32_t i = 0; i < rig.chain.count; i++)
        assert_same(row_file_path("ours", part, rig.chain.links[i]).text,
                    row_file_path(folder, part, rig.chain.links[i]).text);
}

static void sends_only_what_the_other_lacks(void **state UNUSED)
{
    save(1, KEYS);
    save(2, BATCH);
    assert_true(rig.chain.links[0].size_bytes > BUNDLE_BLOCK_BYTES);
    assert_true(carry_out(order_of(2)) > row_chain_bytes(&rig.chain));
    assert_arrived("theirs", 2);
    save(3, BATCH);
    assert_true(carry_out(order_of(3)) < 2 * rig.chain.links[2].size_bytes);
    assert_arrived("theirs", 3);
    assert_int_equal(count_files("theirs/*"), 5);

    /* Another file of the same name replaces the first, whose row file goes. */
    rig.chain.count--;
    save(3, BATCH);
    carry_out(order_of(3));
    assert_arrived("theirs", 3);
    assert_int_equal(count_files("theirs/*"), 5);
    assert_int_equal(rig.stored, 3);
}

static void a_shared_folder_is_only_listed(void **state UNUSED)
{
    save(1, KEYS);
    struct stat before, after;
    assert_int_equal(stat(part_path("ours", part_of(1)).text, &before), 0);
    strcpy(rig.place.path, "ours");
    assert_true(carry_out(order_of(1)) < 16 * KIB);
    assert_int_equal(stat(part_path("ours", part_of(1)).text, &after), 0);
    assert_true(before.st_ino == after.st_ino && rig.stored == 1 && !outcome.text[0]);
}

static void zeros_do_not_travel(void **state UNUSED)
{
    save(1, BATCH);
    struct row_link *link = &rig.chain.links[0];
    struct tensors *tensors = stored_tables_create(part_of(1), &error);
    link->size_bytes = 4 * BUNDLE_BLOCK_BYTES + 5;
    assert_int_equal(
        truncate(row_file_path("ours", part_of(1), *link).text, (off_t)link->size_bytes), 0);
    assert_int_equal(checkpoint_write("ours", tensors, &rig.chain, &error), 0);
    tensors_destroy(tensors);
    assert_true(carry_out(order_of(1)) < 2 * BUNDLE_BLOCK_BYTES);
    assert_arrived("theirs", 1);
}

static void a_name_stays_within_the_folder(void **state UNUSED)
{
    save(1, BATCH);
    struct deposit_order order = order_of(1);
    order.name = "../../up";
    carry_out(order);
    assert_arrived("theirs/jobs/%2E.%2F..%2Fup", 1);
    order.name = "";
    carry_out(order);
    assert_contains(outcome.text, "a job's name has 1 to");
    order = order_of(1);
    order.bundle.chain.links[0].id = 0;
    carry_out(order);
    assert_contains(outcome.text, "makes no sense");
    assert_true(count_files("*") == 2 && count_files("theirs/*") == 1);
}

static void the_state_folder_is_pruned_as_for_its_own(void **state UNUSED)
{
    rig.place.named = false;
    for (uint64_t job = 100; job < 100 + KEPT_UNTRAINED_JOBS + 1; job++)
        close(state_folder_hold("theirs", DEFAULT_JOB, job, &error));
    save(1, BATCH);
    struct deposit_order order = order_of(1);
    order.name = "critic";
    carry_out(order);
    assert_arrived("theirs/job-0000000000000007/jobs/critic", 1);
    assert_int_equal(count_files("theirs/job-0000000000000007/prunable"), 1);
    assert_int_equal(rig.pruned, 1);
}

static void delete_first_row_file_once(void)
{
    if (count_files("theirs/*.rows") == 2 &&
        unlink(row_file_path("theirs", part_of(2), rig.chain.links[0]).text) == 0)
        rig.meddle = NULL;
}

static void a_row_file_that_goes_meanwhile_comes_again(void **state UNUSED)
{
    save(1, BATCH);
    save(2, BATCH);
    rig.meddle = delete_first_row_file_once;
    carry_out(order_of(2));
    assert_null(rig.meddle);
    assert_arrived("theirs", 2);
}

static void a_failure_is_told_and_leaves_nothing(void **state UNUSED)
{
    save(1, KEYS);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){BUNDLE_BLOCK_BYTES, usual.rlim_max});
    carry_out(order_of(1));
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_contains(outcome.text, "File too large");
    assert_contains(logged.text, "cannot keep a copy of part 0 of the checkpoint of step 1");
    assert_int_equal(count_files("theirs/*"), 0);

    struct deposit_order order = order_of(1);
    order.bundle.checksum++;
    carry_out(order);
    assert_contains(outcome.text, "is not the file that was offered");
    assert_int_equal(count_files("theirs/*.safetensors") + rig.stored, 0);

    rig.deaf = true;
    order.timeout_ms = MIN_TIMEOUT_MS;
    carry_out(order);
    assert_string_equal(outcome.text, "it was silent for 0.1 s");
}

static void a_damaged_block_is_refused(void **state UNUSED)
{
    static struct block block;
    save(1, BATCH);
    struct intake intake = {&rig.place, DEFAULT_JOB, order_of(1).bundle,
                            .sweeping = &rig.depository.sweeping};
    assert_int_equal(intake_begin(&intake, &error), 0);
    assert_int_equal(bundle_read(&intake.bundle, "ours", intake.wanted, &block, &error), 0);
    block.bytes[100] ^= 1;
    assert_int_equal(intake_write(&intake, &block, &error), -1);
    assert_contains(error.text, "damaged");
    block.size = UINT32_MAX;
    block.zeros = true;
    assert_int_equal(intake_write(&intake, &block, &error), -1);
    intake_end(&intake);
    assert_int_equal(count_files("theirs/*"), 0);
}

static int export(const char *path, const char *first, const char *second)
{
    struct point point;
    return checkpoint_export_folders(path, (const char *[]){first, second}, second ? 2 : 1,
                                     DEFAULT_JOB, 2, &keeper, &point, &error);
}

static void an_export_takes_whichever_copy_is_sound(void **state UNUSED)
{
    save(1, BATCH);
    save(2, BATCH / 2);
    carry_out(order_of(2));
    assert_int_equal(export("expected", "ours", NULL), 0);
    int fd = open(row_file_path("ours", part_of(2), rig.chain.links[1]).text, O_WRONLY);
    assert_int_equal(pwrite(fd, "damage", 6, 100), 6);
    close(fd);
    assert_int_equal(export("out", "ours", NULL), -1);
    assert_int_equal(export("out", "ours", "theirs"), 0);
    assert_same("out", "expected");
    assert_int_equal(export("out", "theirs", "ours"), 0);
    assert_same("out", "expected");
}

int main(void)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    const struct CMUnitTest tests[] = {
        rig_test(sends_only_what_the_other_lacks),
        rig_test(a_shared_folder_is_only_listed),
        rig_test(zeros_do_not_travel),
        rig_test(a_name_stays_within_the_folder),
        rig_test(the_state_folder_is_pruned_as_for_its_own),
        rig_test(a_row_file_that_goes_meanwhile_comes_again),
        rig_test(a_failure_is_told_and_leaves_nothing),
        rig_test(a_damaged_block_is_refused),
        rig_test(an_export_takes_whichever_copy_is_sound),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
