#include "proto/secret.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/atomic_file.h"
#include "proto/base/home.h"
#include "proto/base/text.h"

#define MIN_FILE_BYTES 8
#define MAX_FILE_BYTES 4096

/* ---- The file */

/* Returns the new size. */
static size_t trim(const uint8_t **text, size_t size)
{
    if (size >= 3 && memcmp(*text, "\xEF\xBB\xBF", 3) == 0) {
        *text += 3;
        size -= 3;
    }
    while (size > 0 && isspace((*text)[size - 1]))
        size--;
    for (; size > 0 && isspace(**text); size--)
        ++*text;
    return size;
}

/* The form that make_file() writes. */
static bool looks_random(const uint8_t *text, size_t size)
{
    size_t digits = 0;
    while (digits < size && isxdigit(text[digits]))
        digits++;
    return digits == size && size == 2 * SECRET_BYTES;
}

/* Text that a person may have chosen is stretched, which is slow, and so only when it is new. */
static int derive_key(struct secret *secret, const uint8_t *text, size_t size, struct error *error)
{
    uint8_t digest[SECRET_BYTES], key[SECRET_BYTES];
    bool done = crypto_sha256(digest, text, size);
    if (done && memcmp(digest, secret->digest, sizeof digest) != 0) {
        memcpy(key, digest, sizeof key);
        done = looks_random(text, size) || crypto_stretch(key, text, size);
        if (done) {
            memcpy(secret->key, key, sizeof key);
            memcpy(secret->digest, digest, sizeof digest);
        }
    }
    explicit_bzero(key, sizeof key);
    explicit_bzero(digest, sizeof digest);
    return done ? 0
                : error_set(error, "cannot use the secret file %s: " CRYPTO_FAILURE, secret->path);
}

/* A copy may have come with the usual mode of a new file. A read-only mount stays as it is. */
static void keep_private(int fd)
{
    struct stat status;
    if (fstat(fd, &status) == 0 && status.st_uid == geteuid() && (status.st_mode & 077))
        fchmod(fd, 0600);
}

static int read_key(struct secret *secret, struct error *error)
{
    const char *path = secret->path;
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(error, "cannot read the secret file %s: %s", path, strerror(errno));
    if (secret->by_default)
        keep_private(fileno(file));
    uint8_t text[MAX_FILE_BYTES + 1];
    size_t size = fread(text, 1, sizeof text, file);
    const uint8_t *start = text;
    size_t length = trim(&start, size);
    int result = 0;
    if (ferror(file))
        result = error_set(error, "cannot read the secret file %s: %s", path, strerror(errno));
    else if (size > MAX_FILE_BYTES || length < MIN_FILE_BYTES)
        result = error_set(error,
                           "the secret file %s must hold %d to %d bytes; make one with: head -c 32 "
                           "/dev/urandom | base64",
                           path, MIN_FILE_BYTES, MAX_FILE_BYTES);
    else
        result = derive_key(secret, start, length, error);
    explicit_bzero(text, sizeof text);
    fclose(file);
    return result;
}

/* Of shards that start together one wins, and none sees half a file. NFS has no rename that
 * refuses to replace, but link() does. */
static int make_file(const char *path, const char *folder, struct error *error)
{
    uint8_t bits[SECRET_BYTES];
    char text[2 * SECRET_BYTES + 1], temporary[PATH_MAX + 8];
    if (!crypto_random(bits))
        return error_set(error, "cannot get random bits: %s", strerror(errno));
    for (size_t i = 0; i < sizeof bits; i++)
        snprintf(text + 2 * i, 3, "%02x", bits[i]);
    text[sizeof text - 1] = '\n';
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    int fd = mkostemp(temporary, O_CLOEXEC), result = 0;
    if (fd < 0 || write(fd, text, sizeof text) != sizeof text || fsync(fd) < 0 ||
        (link(temporary, path) < 0 && errno != EEXIST) || sync_folder(folder) < 0)
        result = error_set(error, "cannot write %s: %s", path, strerror(errno));
    if (fd >= 0) {
        close(fd);
        unlink(temporary);
    }
    explicit_bzero(text, sizeof text);
    explicit_bzero(bits, sizeof bits);
    return result;
}

static int open_users(struct secret *secret, enum secret_use use, struct error *error)
{
    char folder[PATH_MAX];
    if (home_folder(HOME_CONFIG, folder, error) < 0)
        return error_set(error, "%s, or give --secret-file", error->text);
    snprintf(secret->path, sizeof secret->path, "%.*s/secret", PATH_MAX - 8, folder);
    secret->by_default = true;
    if (access(secret->path, F_OK) == 0)
        return read_key(secret, error);
    if (make_private_folder(folder, error) < 0 || /* for a copy to land in, too */
        (use == SECRET_FOR_SERVER && make_file(secret->path, folder, error) < 0))
        return error_set(error,
                         "there is no secret: %s; set XDG_CONFIG_HOME, or give --secret-file",
                         error->text);
    if (use == SECRET_FOR_SERVER)
        return read_key(secret, error);
    secret->missing = secret->doubted = true;
    if (!crypto_random(secret->key))
        return error_set(error, "cannot get random bits: %s", strerror(errno));
    return 0;
}

int secret_open(struct secret *secret, const char *file, enum secret_use use,
                struct secret **chosen, struct error *error)
{
    *secret = (struct secret){0};
    *chosen = file && strcmp(file, NO_SECRET) == 0 ? NULL : secret;
    if (!*chosen)
        return 0;
    if (!file)
        return open_users(secret, use, error);
    snprintf(secret->path, sizeof secret->path, "%s", file);
    return read_key(secret, error);
}

void secret_refresh(struct secret *secret)
{
    struct error ignored; /* a copy may be under way */
    secret->doubted = read_key(secret, &ignored) < 0;
    secret->missing &= secret->doubted;
}

/* ---- Advice */

static bool is_this_host(const struct address *address)
{
    const char *host = address->host;
    return address->local || !*host || strcmp(host, "localhost") == 0 ||
           strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
}

/* As scp names the file on another host, where the home folder may lie elsewhere. */
static struct shell_word remote_file(const struct secret *secret, const struct address *address)
{
    const char *home = secure_getenv("HOME"), *path = secret->path;
    size_t length = home ? strlen(home) : 0;
    if (length > 1 && strncmp(path, home, length) == 0 && path[length] == '/')
        path += length + 1;
    struct error name;
    error_format(&name, strchr(address->host, ':') ? "[%s]:%s" : "%s:%s", address->host, path);
    return shell_word(name.text);
}

void secret_advise(const struct secret *secret, const struct address *shard,
                   const struct address *first, bool first_agrees, struct error *advice)
{
    struct shell_word here = shell_word(secret->path);
    const char *trouble =
        secret->missing ? "it needs a secret, and there is none here" : "it holds another secret";
    bool fetches = shard == first;
    if (!fetches && !first_agrees) {
        error_format(advice,
                     "%s; all copy that of the list's first shard, so start %s first if it is not "
                     "running",
                     trouble, first->text);
    } else if (is_this_host(shard) && fetches) {
        error_format(advice,
                     "%s, so psd runs with another home folder; copy its psd/secret to %s, or name "
                     "that file with --secret-file",
                     trouble, here.text);
    } else if (is_this_host(shard)) {
        error_format(advice, "%s, so psd runs with another home folder; copy %s to its psd/secret",
                     trouble, here.text);
    } else {
        struct shell_word there = remote_file(secret, shard);
        error_format(advice, "%s; copy the file once with: scp -p %s %s", trouble,
                     fetches ? there.text : here.text, fetches ? here.text : there.text);
    }
}
