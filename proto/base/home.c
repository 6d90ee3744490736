#include "proto/base/home.h"

#include <errno.h>
#include <libgen.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/atomic_file.h"

#define ROOM_BYTES 512

/* The specification counts a relative path as unset. */
static const char *absolute_variable(const char *name)
{
    const char *value = secure_getenv(name);
    return value && *value == '/' ? value : NULL;
}

int home_folder(enum home_kind kind, char path[PATH_MAX], struct error *error)
{
    const char *variable = kind == HOME_CONFIG ? "XDG_CONFIG_HOME" : "XDG_STATE_HOME";
    const char *base = absolute_variable(variable), *below = "";
    struct passwd entry, *user = NULL;
    char strings[4096];
    if (!base) {
        base = absolute_variable("HOME");
        below = kind == HOME_CONFIG ? "/.config" : "/.local/state";
    }
    if (!base && getpwuid_r(geteuid(), &entry, strings, sizeof strings, &user) == 0 && user)
        base = user->pw_dir;
    if (!base || *base != '/')
        return error_set(error, "this user has no home folder; set %s", variable);
    int length = (int)strnlen(base, PATH_MAX);
    while (length > 0 && base[length - 1] == '/')
        length--;
    if (snprintf(path, PATH_MAX, "%.*s%s/psd", length, base, below) >= PATH_MAX - ROOM_BYTES)
        return error_set(error, "the home folder's path is too long; set %s", variable);
    return 0;
}

int make_private_folder(const char *path, struct error *error)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const char *parent = dirname(copy);
    if (make_folders(parent, error) < 0)
        return -1;
    if (mkdir(path, 0700) == 0 ? sync_folder(parent) < 0 : errno != EEXIST)
        return error_set(error, "cannot make the folder %s: %s", path, strerror(errno));
    return 0;
}
