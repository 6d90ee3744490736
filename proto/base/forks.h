/* What a forked child must let go of. A child that kept a socket open would hide its parent's death
 * from the peer, so whoever owns descriptors has a guard, which closes them in the child. */
#pragma once

#include <sys/types.h>

/* getpid() without its system call. */
pid_t forks_pid(void);

struct fork_guard {
    void (*in_child)(struct fork_guard *guard); /* inside fork(): only system calls are safe */
    struct fork_guard *next, **link;
};

/* Between these two, which nest, no other thread forks. They surround each change of what a guard
 * reads. The forking thread may hold any lock of the host program, such as Python's, so nothing in
 * between may log, take another lock or wait. */
void forks_hold(void);
void forks_allow(void);

/* The guard stays in place until it is removed. A child starts without guards. */
void fork_guard_add(struct fork_guard *guard, void (*in_child)(struct fork_guard *guard));

/* `guard` may be zeros. */
void fork_guard_remove(struct fork_guard *guard);
