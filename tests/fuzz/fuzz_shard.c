/* Forged frames for the shards of a running job. Some come on a worker's own connections or know
 * the job's stamp, and must not crash or hang a shard. The rest come from a stranger, and then the
 * job must also end as if nothing had happened, with every check of the simulation. */
#include "tests/fuzz/forgery.h"

static void speak(struct stranger *stranger, struct input *input, uint8_t move)
{
    uint32_t slot = move % COUNT_OF(stranger->channels);
    bool opens = !stranger->channels[slot] && (move & 28), insider = move >= 96;
    struct channel *channel = stranger_channel(stranger, slot, move % world.shard_count);
    if (opens)
        channel_send(channel, &((Pb__Open)PB__OPEN__INIT).base);
    world.unchecked |= insider;
    forgery_send(input, channel, insider);
    wire_settle(&stranger->process);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size, 0};
    forgery_begin(&input);
    struct stranger *stranger = stranger_start();
    while (forgery_wait(&input)) {
        uint8_t move = input_take(&input);
        struct server *server = world.servers[move % world.shard_count];
        if (move < 144)
            speak(stranger, &input, move);
        else if (move >= 232)
            forgery_fault(move - 232);
        else if (server)
            forgery_strike(&input, &server->process);
    }
    stranger_stop(stranger);
    forgery_end();
    return 0;
}
