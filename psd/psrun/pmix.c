#include "psd/psrun/pmix.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* The few types and numbers of the PMIx standard's ABI that these calls need. With them here, every
 * build of psrun works under mpirun, whatever headers its machine had. */
#define LIBRARY "libpmix.so.2"
#define TYPE_STRING 3
#define SCOPE_GLOBAL 3

struct pmix_process {
    char job[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    union {
        char *string;
        uint64_t largest[3];
    };
};

struct pmix {
    int (*init)(struct pmix_process *self, void *info, size_t info_count);
    int (*put)(uint8_t scope, const char *key, struct pmix_value *value);
    int (*commit)(void);
    int (*fence)(const struct pmix_process *among, size_t count, void *info, size_t info_count);
    int (*get)(const struct pmix_process *from, const char *key, void *info, size_t info_count,
               struct pmix_value **value);
    int (*finalize)(void *info, size_t info_count);
    const char *(*explain)(int status);
};

static const char key[512] = "psrun.card";

static bool load(struct pmix *pmix)
{
    /* Its plug-ins look for its symbols among the global ones. */
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    return library && (pmix->init = dlsym(library, "PMIx_Init")) &&
           (pmix->put = dlsym(library, "PMIx_Put")) &&
           (pmix->commit = dlsym(library, "PMIx_Commit")) &&
           (pmix->fence = dlsym(library, "PMIx_Fence")) &&
           (pmix->get = dlsym(library, "PMIx_Get")) &&
           (pmix->finalize = dlsym(library, "PMIx_Finalize")) &&
           (pmix->explain = dlsym(library, "PMIx_Error_string"));
}

static int exchange(const struct pmix *pmix, struct pmix_process self, char *text, size_t size)
{
    int status = 0;
    if (self.rank == 0)
        status = pmix->put(SCOPE_GLOBAL, key, &(struct pmix_value){TYPE_STRING, {text}});
    if (status != 0 || (status = pmix->commit()) != 0 ||
        (status = pmix->fence(NULL, 0, NULL, 0)) != 0 || self.rank == 0)
        return status;
    struct pmix_value *value = NULL;
    self.rank = 0;
    status = pmix->get(&self, key, NULL, 0, &value);
    if (status == 0 && value->type == TYPE_STRING) {
        snprintf(text, size, "%s", value->string);
        free(value->string);
    }
    free(value);
    return status;
}

int pmix_broadcast(char *text, size_t size, struct error *error)
{
    struct pmix pmix;
    struct pmix_process self;
    if (!load(&pmix))
        return error_set(error,
                         "under mpirun, psrun needs PMIx (%s); install libpmix2, or put Open "
                         "MPI's copy on LD_LIBRARY_PATH",
                         dlerror());
    int status = pmix.init(&self, NULL, 0);
    if (status == 0) {
        status = exchange(&pmix, self, text, size);
        if (status == 0) /* task 0 stays until the others have its text */
            status = pmix.fence(NULL, 0, NULL, 0);
        pmix.finalize(NULL, 0);
    }
    if (status != 0)
        return error_set(error,
                         "OMPI_COMM_WORLD_SIZE is set, but mpirun does not answer through PMIx "
                         "(%s); start psrun directly from mpirun",
                         pmix.explain(status));
    return 0;
}
