/* Fits y = 3x - 1 by gradient descent. Start it once, or several times with the same shards:
 *
 *     fit [host0:50000,host1:50000] */
#include <libworker.h>
#include <stdio.h>

#define POINTS 100

static void print_line(void *context, int level, const char *line)
{
    (void)context;
    (void)level;
    fprintf(stderr, "%s\n", line);
}

/* The mean gradient of half the squared error, over the token's slice of the data. */
static void compute(const lw_token *token, const float line[2], float gradient[2])
{
    gradient[0] = gradient[1] = 0;
    for (int64_t i = 0; i < token->samples; i++) {
        float x = (float)((token->first_sample + i) * 37 % POINTS) / POINTS * 2 - 1;
        float miss = line[0] * x + line[1] - (3 * x - 1);
        gradient[0] += miss * x / (float)token->samples;
        gradient[1] += miss / (float)token->samples;
    }
}

static int train(lw_worker *worker, float line[2])
{
    const int64_t shape[] = {2};
    int variable = lw_declare(worker, "line", LW_TRAINED, 1, shape, NULL);
    if (variable < 0 || lw_join(worker) < 0)
        return -1;
    lw_token token = LW_TOKEN_INIT;
    int result = LW_OK;
    while ((result = lw_next_step(worker, &token)) == LW_OK) {
        float gradient[2];
        if (lw_pull(worker, variable, line) < 0)
            return -1;
        compute(&token, line, gradient);
        if (lw_push(worker, variable, gradient) < 0)
            return -1;
    }
    return result < 0 || lw_pull(worker, variable, line) < 0 ? -1 : lw_finish(worker);
}

int main(int argc, char **argv)
{
    lw_options options = LW_OPTIONS_INIT;
    options.servers = argc > 1 ? argv[1] : NULL;
    options.steps = 500;
    options.samples = 16;
    options.optimizer.learning_rate = 0.2;
    options.log = print_line;

    lw_worker *worker = lw_create(&options);
    float line[2] = {0, 0};
    int result = train(worker, line);
    if (result < 0)
        fprintf(stderr, "%s\n", lw_error(worker));
    else
        printf("y = %.3f x %+.3f\n", line[0], line[1]);
    lw_destroy(worker);
    return result < 0;
}
