#include "psd/psrun/pmix.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The few types and numbers of the PMIx standard's ABI that these calls need. With them here, every
 * build of psrun works under mpirun, whatever headers its machine had. */
#define LIBRARY "libpmix.so.2"
#define TYPE_BYTES 27
#define SCOPE_GLOBAL 3
#define KEY_BYTES 512

struct pmix_process {
    char job[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    union {
        struct {
            const void *bytes;
            size_t size;
        };
        uint64_t largest[3];
    };
};

static struct {
    int (*init)(struct pmix_process *self, void *info, size_t info_count);
    int (*put)(uint8_t scope, const char *key, struct pmix_value *value);
    int (*commit)(void);
    int (*fence)(const struct pmix_process *among, size_t count, void *info, size_t info_count);
    int (*get)(const struct pmix_process *from, const char *key, void *info, size_t info_count,
               struct pmix_value **value);
    int (*finalize)(void *info, size_t info_count);
    const char *(*explain)(int status);
} pmix;

static struct pmix_process self;

static bool load(void)
{
    /* Its plug-ins look for its symbols among the global ones. */
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    return library && (pmix.init = dlsym(library, "PMIx_Init")) &&
           (pmix.put = dlsym(library, "PMIx_Put")) &&
           (pmix.commit = dlsym(library, "PMIx_Commit")) &&
           (pmix.fence = dlsym(library, "PMIx_Fence")) && (pmix.get = dlsym(library, "PMIx_Get")) &&
           (pmix.finalize = dlsym(library, "PMIx_Finalize")) &&
           (pmix.explain = dlsym(library, "PMIx_Error_string"));
}

static int check(int status, struct error *error)
{
    if (status == 0)
        return 0;
    return error_set(error,
                     "OMPI_COMM_WORLD_SIZE is set, but mpirun does not answer through PMIx (%s); "
                     "start psrun directly from mpirun",
                     pmix.explain(status));
}

int pmix_open(struct error *error)
{
    if (!load())
        return error_set(error,
                         "under mpirun, psrun needs PMIx (%s); install libpmix2, or put Open "
                         "MPI's copy on LD_LIBRARY_PATH",
                         dlerror());
    return check(pmix.init(&self, NULL, 0), error);
}

int pmix_publish(const char *name, const void *bytes, size_t size, struct error *error)
{
    char key[KEY_BYTES] = "";
    snprintf(key, sizeof key, "psrun.%s", name);
    struct pmix_value value = {TYPE_BYTES, .bytes = bytes, .size = size};
    return check(pmix.put(SCOPE_GLOBAL, key, &value), error);
}

int pmix_meet(struct error *error)
{
    return check(pmix.commit(), error) < 0 ? -1 : check(pmix.fence(NULL, 0, NULL, 0), error);
}

int pmix_read(int task, const char *name, void *bytes, size_t size, struct error *error)
{
    char key[KEY_BYTES] = "";
    snprintf(key, sizeof key, "psrun.%s", name);
    struct pmix_process from = self;
    struct pmix_value *value = NULL;
    from.rank = (uint32_t)task;
    bool found = pmix.get(&from, key, NULL, 0, &value) == 0 && value->type == TYPE_BYTES;
    bool fits = found && value->size == size;
    if (fits)
        memcpy(bytes, value->bytes, size);
    if (found)
        free((void *)value->bytes);
    free(value);
    return fits ? 0 : error_set(error, "task %d does not run this release of psrun", task);
}

void pmix_close(void)
{
    pmix.finalize(NULL, 0);
}
