#include "psd/psrun/trust.h"

#include <errno.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

int trust_make_token(struct trust *trust, struct error *error)
{
    trust->token_is_private = true;
    if (getrandom(trust->token, sizeof trust->token, 0) != sizeof trust->token)
        return error_set(error, "the kernel gives no random bits: %s", strerror(errno));
    return 0;
}

void trust_name_token(struct trust *trust, const char *name)
{
    trust->token_is_private = false;
    SHA256((const uint8_t *)name, strlen(name), trust->token);
}

int trust_open(struct trust *trust, const struct settings *settings, enum secret_use use,
               struct error *error)
{
    struct secret *chosen;
    if (secret_open(&trust->held, settings->secret_file, use, &chosen, error) == 0) {
        trust->waived = !chosen;
        trust->holds = chosen && !chosen->missing;
        return 0;
    }
    if (settings->secret_file || !trust->token_is_private)
        return -1;
    if (use == SECRET_FOR_SERVER)
        log_warning(&settings->log, "%s. This job gets a secret of its own", error->text);
    return 0;
}

/* ---- Keys */

/* With `of_held`, the result needs the held secret too, and else only the token. */
static void derive(const struct trust *trust, bool of_held, const char *purpose,
                   uint8_t key[SECRET_BYTES])
{
    static const uint8_t nothing[SECRET_BYTES];
    char message[TOKEN_BYTES + 32] = "";
    memcpy(message, trust->token, TOKEN_BYTES);
    snprintf(message + TOKEN_BYTES, sizeof message - TOKEN_BYTES, "psrun %s", purpose);
    if (!HMAC(EVP_sha256(), of_held ? trust->held.key : nothing, SECRET_BYTES,
              (const uint8_t *)message, sizeof message, key, NULL))
        abort(); /* no key is better than one that anybody knows */
}

static void derive_text(const struct trust *trust, bool of_held, const char *purpose,
                        char text[TRUST_TEXT_BYTES])
{
    uint8_t key[SECRET_BYTES];
    derive(trust, of_held, purpose, key);
    for (size_t i = 0; i < sizeof key; i++)
        snprintf(text + 2 * i, 3, "%02x", key[i]);
}

static bool needs_held(const struct trust *trust)
{
    return trust->holds && !(trust->held.by_default && trust->token_is_private);
}

struct secret *trust_door_key(struct trust *trust, unsigned port)
{
    char purpose[16];
    snprintf(purpose, sizeof purpose, "door %u", port);
    trust->door.by_default = needs_held(trust) && trust->held.by_default;
    if (trust->door.by_default)
        secret_refresh(&trust->held);
    derive(trust, needs_held(trust), purpose, trust->door.key);
    return &trust->door;
}

void trust_mark(const struct trust *trust, char mark[TRUST_TEXT_BYTES])
{
    snprintf(mark, TRUST_TEXT_BYTES, "%s", trust->waived ? NO_SECRET : "");
    if (trust->holds)
        derive_text(trust, true, "mark", mark);
}

/* It lives in memory, so that no end of psrun leaves a file behind. */
static int make_secret_of_job(struct trust *trust, struct error *error)
{
    char text[TRUST_TEXT_BYTES], pid[32] = "";
    derive_text(trust, needs_held(trust), "job", text);
    int fd = memfd_create("psd-secret", MFD_CLOEXEC);
    if (fd < 0 || write(fd, text, strlen(text)) < 0 ||
        readlink("/proc/self", pid, sizeof pid - 1) < 0)
        return error_set(error, "cannot keep a secret under /proc (%s); give --secret-file",
                         strerror(errno));
    snprintf(trust->file, sizeof trust->file, "/proc/%s/fd/%d", pid, fd);
    return secret_open(&trust->of_job, trust->file, SECRET_FOR_CLIENT, &trust->secret, error);
}

int trust_settle(struct trust *trust, bool agreed, struct error *error)
{
    if (!agreed)
        return make_secret_of_job(trust, error);
    trust->secret = trust->waived ? NULL : &trust->held;
    if (trust->waived || !realpath(trust->held.path, trust->file))
        snprintf(trust->file, sizeof trust->file, "%s",
                 trust->waived ? NO_SECRET : trust->held.path);
    return 0;
}
