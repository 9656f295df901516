#include "ledger/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ledger/thread.h"

enum {
    STACK = 16 << 10,
};
/* System calls that old headers lack, and that an old kernel refuses. */
enum { PIDFD_OPEN = 434, CLOSE_RANGE = 436 };

/* glibc's other name for clone. ThreadSanitizer intercepts the usual one, and takes it for a fork. */
extern int __clone(int (*function)(void *), void *stack, int flags, void *argument, ...);

/* The go-between's, the keeper's and the copy's. */
static char stacks[3][STACK] __attribute__((aligned(16)));
static char lock_path[PATH_MAX];

/* These processes share the thread-local storage of the thread that starts them, so they make bare system calls only.
 */

static int keep(void *lock) {
    syscall(SYS_flock, lock, LOCK_SH);
    return (int)syscall(SYS_exit, 0);
}

static void close_descriptors(void) {
    struct rlimit most;
    if (syscall(CLOSE_RANGE, 0, ~0u, 0) == 0 || getrlimit(RLIMIT_NOFILE, &most)) return;
    for (rlim_t fd = 0; fd < most.rlim_cur && fd < 1 << 20; fd++) syscall(SYS_close, fd);
}

/* The program may drop its privileges later, and can still write to this memory. So the keeper must be harmless. */
static bool confine(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SECCOMP_ARCHITECTURE, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_flock, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {LENGTH(code), code};
    return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

/* A go-between that ends at once, so that ortprobe adopts the keeper. The program's thread waits meanwhile. */
static int launch(void *copies) {
    close_descriptors();
    long lock = syscall(SYS_openat, AT_FDCWD, lock_path, O_RDONLY);
    /* Descriptor 1. Through it ortprobe can learn how a process ended that is not its child. */
    syscall(PIDFD_OPEN, ledger->pid, 0);
    syscall(SYS_setsid);
    syscall(SYS_chdir, "/");
    prctl(PR_SET_NAME, "ortprobe-keeper");
    bool ready = lock >= 0 && (confine() || geteuid() != 0);
    int pid = ready ? __clone(keep, stacks[copies ? 2 : 1] + STACK, copies ? 0 : CLONE_VM, (void *)lock) : -1;
    if (pid > 0) PUBLISH(*(copies ? &ledger->copy_keeper : &ledger->keeper), (u32)pid);
    else ledger->keeper_error = (u32)errno;
    return 0;
}

static void start(bool copies) {
    u64 all = ~(u64)0, before;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    /* With no exit signal the program's wait() does not see it; untraced, a debugger does not take it for a thread. */
    int pid = __clone(launch, stacks[0] + STACK, CLONE_VM | CLONE_VFORK | CLONE_UNTRACED, (void *)(word)copies);
    if (pid > 0) waitpid(pid, NULL, (int)__WCLONE);
    else ledger->keeper_error = (u32)errno;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
}

static bool is_possible(void) {
    /* valgrind dies of such a clone, and a program that adopts orphans would get the keeper as its child. */
    const char *preloaded = getenv("LD_PRELOAD");
    int adopts_orphans = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &adopts_orphans);
    return !(preloaded && strstr(preloaded, "vgpreload")) && !adopts_orphans && getpid() != 1;
}

void keeper_start(void) {
    static u32 started_for;
    /* The exchange settles which of two threads starts it. */
    if (!storage_is_file() || ledger->status & STATUS_SANITIZER ||
        __atomic_exchange_n(&started_for, ledger->pid, __ATOMIC_RELAXED) == ledger->pid)
        return;
    INSIDE_TRACER;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    /* After an attach it could not be ortprobe's child, and would outlast the attach as somebody else's. */
    if (storage_is_for_attaching() || !is_possible()) {
        ledger->keeper_error = storage_is_for_attaching() ? EISCONN : ENOTSUP;
        return;
    }
    snprintf(lock_path, sizeof lock_path, "%s/lock", storage_folder());
    start(false);
}

void keeper_start_copy(void) {
    if (!storage_is_file() || !OBSERVE(ledger->keeper) || ledger->copy_keeper || !is_possible()) return;
    INSIDE_TRACER;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    start(true);
}
