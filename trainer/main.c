#include "trainer/run/worker.h"

int main(int argc, char **argv)
{
    return worker_main(argc, argv, backend_cuda);
}
