/* Forged frames for the workers of a running job, which must not crash or hang. Shards die now and
 * then, so that the frames also meet workers that recover the job. */
#include "tests/fuzz/forgery.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size, 0};
    forgery_begin(&input);
    world.unchecked = true;
    while (forgery_wait(&input)) {
        uint8_t move = input_take(&input);
        struct server *server = world.servers[move % world.shard_count];
        if (move >= 248 && world.trainer_count < 8)
            trainer_start((struct habits){.observer = move & 1, .restart = move & 2});
        else if (move >= 232 && server)
            server_kill(server, false, 0);
        else if (world.trainer_count > 0)
            forgery_strike(&input, trainer_process(world.trainers[move % world.trainer_count]));
    }
    forgery_end();
    return 0;
}
