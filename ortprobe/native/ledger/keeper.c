#include "ledger/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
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
#include "ledger/watcher.h"

enum {
    STACK = 16 << 10,
};
/* System calls that old headers lack, and that an old kernel refuses. */
enum { PIDFD_OPEN = 434, CLOSE_RANGE = 436 };

/* glibc's other name for clone. ThreadSanitizer intercepts the usual one, and takes it for a fork. */
extern int __clone(int (*function)(void *), void *stack, int flags, void *argument, ...);

/* The go-between's and the keeper's. */
static char stacks[2][STACK] __attribute__((aligned(16)));
static char lock_path[PATH_MAX];
/* The process for which it was started. */
static u32 started_for;

/* The keeper shares the thread-local storage of a thread that may have ended. So it makes bare system calls, which
 * leave errno alone, and keeps its variables here, where they need no stack protector. */
static struct {
    long lock;
    struct pollfd program;
    struct timespec pause;
    char chunk[4096], line[64];
} kept;

static word read_hexadecimal(const char *text) {
    word number = 0;
    for (; *text != '-' && *text != ' '; text++)
        number = number * 16 + (word)(*text <= '9' ? *text - '0' : *text - 'a' + 10);
    return number;
}

/* A line of the memory map is "START-END rw-s OFFSET DEVICE INODE PATH", and `tail` has its last characters. Anonymous
 * shared memory counts as "(deleted)". That stays, and so does the ledger. */
static void unmap_if_shared_file(u64 tail) {
    static const u64 dot_ledger = 0x2e6c6564676572;
    const char *end = kept.line, *access = kept.line;
    while (*end++ != '-') continue;
    while (*access++ != ' ') continue;
    if (access[3] != 's' || (char)tail == ')' || tail << 8 == dot_ledger << 8) return;
    word start = read_hexadecimal(kept.line);
    arch_system_call(SYS_munmap, start, read_hexadecimal(end) - start, 0, 0);
}

static void unmap_shared_files(long maps) {
    size_t length = 0;
    u64 tail = 0;
    for (long got; (got = arch_system_call(SYS_read, (word)maps, (word)kept.chunk, sizeof kept.chunk, 0)) > 0;)
        for (const char *next = kept.chunk; next < kept.chunk + got; next++) {
            if (*next == '\n') unmap_if_shared_file(tail), length = 0;
            else if (length < sizeof kept.line) kept.line[length++] = *next;
            tail = tail << 8 | (u8)*next;
        }
}

/* The program may drop its privileges later, and can still write to this memory. So the keeper must be harmless. */
static bool confine(void) {
    static struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SECCOMP_ARCHITECTURE, 0, 7),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_futex, 6, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ppoll, 5, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_read, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_munmap, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_flock, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    static struct sock_fprog filter = {LENGTH(code), code};
    return !arch_system_call(SYS_prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER, (word)&filter, 0);
}

static int keep(UNUSED void *unused) {
    long maps = arch_system_call(SYS_openat, (word)AT_FDCWD, (word) "/proc/self/maps", O_RDONLY, 0);
    bool is_harmless = confine() || arch_system_call(SYS_geteuid, 0, 0, 0, 0) != 0;
    /* ortprobe holds the lock for as long as it lives. */
    while (is_harmless && arch_system_call(SYS_flock, (word)kept.lock, LOCK_SH | LOCK_NB, 0, 0) == -EWOULDBLOCK) {
        kept.pause = (struct timespec){1, 0};
        if (arch_system_call(SYS_ppoll, (word)&kept.program, 1, (word)&kept.pause, 0) <= 0) continue;
        watcher_ring();
        unmap_shared_files(maps);
        arch_system_call(SYS_flock, (word)kept.lock, LOCK_SH, 0, 0);
    }
    return (int)arch_system_call(SYS_exit, 0, 0, 0, 0);
}

static void close_descriptors(void) {
    struct rlimit most;
    if (syscall(CLOSE_RANGE, 0, ~0u, 0) == 0 || getrlimit(RLIMIT_NOFILE, &most)) return;
    for (rlim_t fd = 0; fd < most.rlim_cur && fd < 1 << 20; fd++) syscall(SYS_close, fd);
}

/* A go-between that ends at once, so that ortprobe adopts the keeper. The program's thread waits meanwhile. */
static int launch(UNUSED void *unused) {
    close_descriptors();
    kept.lock = syscall(SYS_openat, AT_FDCWD, lock_path, O_RDONLY);
    /* Descriptor 1. Through it ortprobe can also learn how a process ended that is not its child. */
    kept.program = (struct pollfd){(int)syscall(PIDFD_OPEN, ledger->pid, 0), POLLIN, 0};
    syscall(SYS_setsid);
    syscall(SYS_chdir, "/");
    prctl(PR_SET_NAME, "ortprobe-keeper");
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    int pid = kept.lock >= 0 ? __clone(keep, stacks[1] + STACK, CLONE_VM, NULL) : -1;
    if (pid > 0) PUBLISH(ledger->keeper, (u32)pid);
    else ledger->keeper_error = (u32)errno;
    return 0;
}

static void start(void) {
    u64 all = ~(u64)0, before;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    /* With no exit signal the program's wait() does not see it; untraced, a debugger does not take it for a thread. */
    int pid = __clone(launch, stacks[0] + STACK, CLONE_VM | CLONE_VFORK | CLONE_UNTRACED, NULL);
    if (pid > 0) waitpid(pid, NULL, (int)__WCLONE);
    else ledger->keeper_error = (u32)errno;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
}

bool keeper_is_under_valgrind(void) {
    const char *preloaded = getenv("LD_PRELOAD");
    return preloaded && strstr(preloaded, "vgpreload");
}

/* A program that adopts orphans would get the keeper as its child. */
static bool is_possible(void) {
    int adopts_orphans = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &adopts_orphans);
    return !keeper_is_under_valgrind() && !adopts_orphans && getpid() != 1;
}

void keeper_start(void) {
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
    start();
    watcher_ring();
}

void keeper_forget(void) {
    STORE(started_for, 0);
    self.loaded = true; /* sends this thread's next call through calls_prepare() */
}
