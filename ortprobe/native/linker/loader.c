#include "linker/loader.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/base.h"

/* glibc does not reset the lock of dl_iterate_phdr in a forked child, whose next dlopen would then hang. So visits
 * share this lock and a fork takes it alone. Either side gives up after a while: through another fork handler or
 * the program's own dl_iterate_phdr, the holder may be waiting for the very thread that asks. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static __thread bool held_for_fork __attribute__((tls_model("initial-exec")));

enum { PATIENCE_SECONDS = 2 };

static bool take(int (*timed_lock)(pthread_rwlock_t *, const struct timespec *)) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += PATIENCE_SECONDS;
    return timed_lock(&lock, &deadline) == 0;
}

static void before_fork(void) { held_for_fork = take(pthread_rwlock_timedwrlock); }

static void in_parent(void) {
    if (held_for_fork) pthread_rwlock_unlock(&lock);
}

static void in_child(void) { lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER; }

void loader_start(void) { pthread_atfork(before_fork, in_parent, in_child); }

int loader_visit(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context) {
    bool held = take(pthread_rwlock_timedrdlock);
    int result = dl_iterate_phdr(visit, context);
    if (held) pthread_rwlock_unlock(&lock);
    return result;
}

/* The kernel adds 0 to the word, atomically, or says that it cannot. */
static bool is_read_only(word address) {
    int add_nothing = FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0);
    return syscall(SYS_futex, address, FUTEX_WAKE_OP_PRIVATE, 0, 0L, address, add_nothing) < 0 && errno == EFAULT;
}

relro_state loader_relro(const struct dl_phdr_info *info) {
    word page_mask = ~((word)getpagesize() - 1);
    for (const Elf64_Phdr *s = info->dlpi_phdr; s < info->dlpi_phdr + info->dlpi_phnum; s++) {
        word start = info->dlpi_addr + s->p_vaddr, end = (start + s->p_memsz) & page_mask;
        if (s->p_type == PT_GNU_RELRO && start < end)
            return is_read_only(end - sizeof(u32)) ? RELRO_PROTECTED : RELRO_WRITABLE;
    }
    return RELRO_NONE;
}
