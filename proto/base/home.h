/* The user's own folders for psd, by the XDG Base Directory Specification. */
#pragma once

#include <limits.h>

#include "proto/base/error.h"

enum home_kind {
    HOME_CONFIG, /* $XDG_CONFIG_HOME/psd, or ~/.config/psd */
    HOME_STATE,  /* $XDG_STATE_HOME/psd, or ~/.local/state/psd */
};

/* Only names it. The path is absolute, and leaves room for a few names more. */
int home_folder(enum home_kind kind, char path[PATH_MAX], struct error *error);

/* As make_folders(), but if the last one is new, only its owner may enter it. */
int make_private_folder(const char *path, struct error *error);
