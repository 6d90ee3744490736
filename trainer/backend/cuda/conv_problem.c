#include "trainer/backend/cuda/conv_problem.h"

#include "trainer/backend/cuda/kernels/layout.h"

static struct conv_problem folded(struct conv_problem problem)
{
    int fold = problem.stride;
    problem.filter.h = (problem.filter.h + fold - 1) / fold;
    problem.filter.w = (problem.filter.w + fold - 1) / fold;
    problem.x.h = problem.y.h + problem.filter.h - 1;
    problem.x.w = problem.y.w + problem.filter.w - 1;
    problem.x.c = problem.filter.c = fold * fold * FOLD_CHANNELS;
    problem.stride = 1;
    problem.pad_h = problem.pad_w = 0;
    problem.fold = fold;
    return problem;
}

struct conv_problem conv_problem_of(const struct op *op, enum conv_pass pass, bool bf16, bool plain)
{
    struct conv_problem problem = {
        .x = op->in,
        .filter = {op->out.c, op->window.h, op->window.w, op->in.c},
        .y = op->out,
        .stride = op->window.stride,
        .pad_h = op->window.pad_h,
        .pad_w = op->window.pad_w,
        .fold = 1,
        .bf16 = bf16,
        .pass = pass,
        .accumulate = pass == CONV_BACKWARD_DATA && op->accumulate && !plain,
    };
    bool folds = !plain && !op->needs_dx && op->filter_channels <= FOLD_CHANNELS &&
                 op->window.stride > 1 && shape_count(folded(problem).x) <= INT32_MAX;
    return folds ? folded(problem) : problem;
}

bool conv_has_pass(const struct op *op, enum conv_pass pass)
{
    if (pass == CONV_FORWARD)
        return true;
    return pass == CONV_BACKWARD_DATA ? op->needs_dx : op->needs_d_variables;
}
