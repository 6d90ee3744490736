/* Forged frames for the shards of a running job. Some come on a worker's own connections or know
 * the job's stamp, and must not crash or hang a shard. The rest come from a stranger, and then the
 * job must also end as if nothing had happened, with every check of the simulation. */
#include "tests/fuzz/forgery.h"

#define STRANGER_CONNECTIONS 4

static struct process *stranger;
static struct channel *channels[STRANGER_CONNECTIONS];

static int ignore_frame(void *owner UNUSED, const struct frame *frame UNUSED,
                        struct error *error UNUSED)
{
    return 0;
}

static void forget(void *owner, enum loss loss UNUSED, const char *reason UNUSED)
{
    *(struct channel **)owner = NULL;
}

/* It does not wait for answers, so its frames follow the handshake at once. */
static void speak(struct input *input, uint8_t move)
{
    static const struct channel_handler handler = {.receive = ignore_frame, .lost = forget};
    struct channel **channel = &channels[move % STRANGER_CONNECTIONS];
    if (!*channel) {
        *channel = wire_dial(stranger, world.servers[move % world.shard_count], NULL, NULL);
        channel_start(*channel, SIDE_CLIENT, NULL, &handler, channel);
        if (move & 28)
            channel_send(*channel, &((Pb__Open)PB__OPEN__INIT).base);
    }
    world.unchecked |= move >= 96;
    forgery_send(input, *channel, move >= 96);
    wire_settle(stranger);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size};
    forgery_begin(&input);
    stranger = sim_alloc(sizeof *stranger);
    process_init(stranger, "stranger", 1);
    memset(channels, 0, sizeof channels);
    while (forgery_wait(&input)) {
        uint8_t move = input_take(&input);
        struct server *server = world.servers[move % world.shard_count];
        if (move < 144) {
            speak(&input, move);
        } else if (server && move < 248) {
            forgery_strike(&input, &server->process);
        } else if (server) {
            world.harmed = true;
            server_terminate(server);
        }
    }
    wire_sever(stranger, false);
    wire_free(stranger);
    forgery_end();
    return 0;
}
