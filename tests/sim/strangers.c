/* A process that is no part of the job. It says what a test or a fuzzer gives it to say, and
 * ignores the answers. */
#include "tests/sim/sim.h"

static int ignore_frame(void *owner UNUSED, const struct frame *frame UNUSED,
                        struct error *error UNUSED)
{
    return 0;
}

static void on_lost(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct stranger *stranger = owner;
    error_format(&stranger->loss, "%s", reason);
    for (size_t i = 0; i < COUNT_OF(stranger->channels); i++) {
        if (stranger->channels[i] && stranger->channels[i]->closed)
            stranger->channels[i] = NULL;
    }
}

struct stranger *stranger_start(void)
{
    struct stranger *stranger = sim_alloc(sizeof *stranger);
    process_init(&stranger->process, "stranger", 1);
    return stranger;
}

struct channel *stranger_channel(struct stranger *stranger, uint32_t slot, uint32_t shard)
{
    static const struct channel_handler handler = {.receive = ignore_frame, .lost = on_lost};
    if (!stranger->channels[slot]) {
        stranger->channels[slot] = wire_dial(&stranger->process, world.servers[shard], NULL, NULL);
        channel_start(stranger->channels[slot], SIDE_CLIENT, NULL, &handler, stranger);
    }
    return stranger->channels[slot];
}

void stranger_stop(struct stranger *stranger)
{
    wire_sever(&stranger->process, false);
    wire_free(&stranger->process);
}
