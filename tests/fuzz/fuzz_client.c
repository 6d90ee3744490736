/* Forged frames for the workers of a running job, which must not crash or hang. The simulation's
 * faults strike too, so that the frames also meet workers that recover the job. */
#include "tests/fuzz/forgery.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size, 0};
    forgery_begin(&input);
    world.unchecked = true;
    while (forgery_wait(&input)) {
        uint8_t move = input_take(&input);
        if (move >= 208)
            forgery_fault(move - 208);
        else if (focus->trainer_count > 0)
            forgery_strike(&input, trainer_process(focus->trainers[move % focus->trainer_count]));
    }
    forgery_end();
    return 0;
}
