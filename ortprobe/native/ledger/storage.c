#include "ledger/storage.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { LOG_STEP = 256 << 10, PAGE = 4096 };
#define DEFAULT_LIMIT ((u64)16 << 30)

ledger_header *ledger;
union gate gate __attribute__((aligned(PAGE)));

static char folder[PATH_MAX - 64];
/* The file is opened anew for each growth: programs close descriptors that they do not know. */
static char path[PATH_MAX];
static size_t log_reserved;
/* Atomic, because shards grow independently. */
static u64 next_offset, bytes_used;
static u64 limit;
static bool closes_at_fork;

bool storage_is_file(void) { return folder[0]; }

void storage_mark(u32 status) { __atomic_fetch_or(&ledger->status, status, __ATOMIC_RELAXED); }

bool storage_closes_at_fork(void) { return closes_at_fork; }

errno_and_cancel_state save_errno_and_cancel_state(void) {
    errno_and_cancel_state saved = {.error = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved.cancellation);
    errno = 0;
    return saved;
}

void restore_errno_and_cancel_state(const errno_and_cancel_state *saved) {
    pthread_setcancelstate(saved->cancellation, NULL);
    errno = saved->error;
}

void storage_give_up(int error) {
    STORE(ledger->full_because, (u32)error);
    storage_mark(STATUS_FULL);
    STORE(gate.open, false);
}

void *storage_private(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Claims the disk space now: a write to a hole on a full disk would kill the program with SIGBUS. */
static bool claim(int fd, u64 offset, u64 bytes) {
    struct rlimit size;
    if (getrlimit(RLIMIT_FSIZE, &size) == 0 && offset + bytes > size.rlim_cur) return errno = EFBIG, false;
    int error;
    do error = posix_fallocate(fd, (off_t)offset, (off_t)bytes);
    while (error == EINTR);
    return (errno = error) == 0;
}

static bool within_limit(u64 bytes) { return ADD(bytes_used, bytes) <= limit; }

bool storage_reserve_log(size_t end) {
    if (end <= log_reserved) return true;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    size_t more = (end - log_reserved + LOG_STEP - 1) / LOG_STEP * LOG_STEP;
    bool ok = log_reserved + more <= LOG_END && within_limit(more);
    if (ok && storage_is_file()) {
        int fd = open(path, O_RDWR | O_CLOEXEC);
        ok = fd >= 0 && claim(fd, log_reserved, more);
        if (fd >= 0) close(fd);
    }
    if (ok) log_reserved += more;
    else storage_give_up(errno);
    return ok;
}

static void *map_from_file(size_t bytes, u32 *page) {
    u64 alignment = (u64)sysconf(_SC_PAGESIZE), room = (bytes + alignment - 1) / alignment * alignment;
    u64 offset = ADD(next_offset, room) - room;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return NULL;
    void *memory = MAP_FAILED;
    if (offset / PAGE <= UINT32_MAX && claim(fd, offset, bytes))
        memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, (off_t)offset);
    close(fd);
    *page = (u32)(offset / PAGE);
    return memory == MAP_FAILED ? NULL : memory;
}

void *storage_map(size_t bytes, u32 *page) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    void *memory = NULL;
    *page = 0;
    if (within_limit(bytes)) memory = storage_is_file() ? map_from_file(bytes, page) : storage_private(bytes);
    if (memory) madvise(memory, bytes, MADV_DONTFORK);
    else storage_give_up(errno);
    return memory;
}

void storage_unmap(void *memory, size_t bytes, u32 page) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    if (page) madvise(memory, bytes, MADV_REMOVE);
    munmap(memory, bytes);
    ADD(bytes_used, -(u64)bytes);
}

/* Writes the private header and log to a new file and maps that in their place. A file that could not be
 * filled is left empty, which tells the reader that this process went unrecorded. */
static bool move_to_file(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    char draft[sizeof path + 8];
    snprintf(path, sizeof path, "%s/%012lld%09ld-%u.ledger", folder, (long long)now.tv_sec, now.tv_nsec, ledger->pid);
    snprintf(draft, sizeof draft, "%s.draft", path);
    int fd = open(draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return false;
    size_t used = (size_t)ledger->log_used * LOG_UNIT;
    bool ok = claim(fd, 0, log_reserved) && pwrite(fd, ledger, used, 0) == (ssize_t)used &&
              mmap(ledger, LOG_END, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED;
    if (!ok && ftruncate(fd, 0) != 0) unlink(draft);
    close(fd);
    return rename(draft, path) == 0 && ok;
}

static bool begin(void) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    ledger->pid = (u32)getpid();
    next_offset = LOG_END;
    bytes_used = log_reserved;
    if (storage_is_file() && !move_to_file()) return false;
    STORE(gate.open, !(ledger->status & STATUS_FULL));
    return true;
}

static void read_command(void) {
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    if (read(fd, ledger->command, sizeof ledger->command - 1) < 0) ledger->command[0] = 0;
    close(fd);
}

bool storage_open(const char *directory) {
    if (directory && strlen(directory) >= sizeof folder) return false;
    strcpy(folder, directory ? directory : "");
    const char *setting = getenv("ORTPROBE_LEDGER_MB");
    limit = setting && atoll(setting) > 0 ? (u64)atoll(setting) << 20 : DEFAULT_LIMIT;
    if (!(ledger = storage_private(LOG_END))) return false;
    ledger->magic = LEDGER_MAGIC;
    ledger->log_used = sizeof *ledger / LOG_UNIT;
    log_reserved = (sizeof *ledger / LOG_STEP + 1) * LOG_STEP;
    read_command();
    closes_at_fork = madvise(&gate, sizeof gate, MADV_WIPEONFORK) == 0;
    return begin();
}

bool storage_detach(void) {
    STORE(gate.open, false);
    ledger_header *copy = storage_private(LOG_END);
    if (!copy) return false;
    /* The parent may be appending meanwhile; whatever `log_used` covers is complete. */
    memcpy(copy, ledger, offsetof(ledger_header, blocks));
    copy->log_used = OBSERVE(ledger->log_used);
    if ((size_t)copy->log_used * LOG_UNIT > log_reserved) log_reserved = (size_t)copy->log_used * LOG_UNIT;
    memcpy(copy + 1, ledger + 1, (size_t)copy->log_used * LOG_UNIT - sizeof *copy);
    if (mremap(copy, LOG_END, LOG_END, MREMAP_MAYMOVE | MREMAP_FIXED, ledger) == MAP_FAILED) return false;
    ledger->status &= STATUS_FULL | STATUS_UNHOOKED | STATUS_SANITIZER;
    ledger->unmodelled_calls = ledger->crash_signal = 0;
    memset(ledger->samples, 0, sizeof ledger->samples);
    for (int i = 0; i < MAX_RUNTIMES; i++) ledger->runtimes[i].used = 0;
    return true;
}

void storage_restart(void) { begin(); }
