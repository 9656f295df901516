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
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { LOG_STEP = 256 << 10, PAGE = 4096 };
/* The file is sparse, and offsets are never used twice. */
#define LARGEST_FILE ((u64)8 << 40)
#define POPULATE_WRITE 23 /* MADV_POPULATE_WRITE, from Linux 5.14 */
#define DEFAULT_LIMIT ((u64)16 << 30)

ledger_header *ledger;
union gate gate __attribute__((aligned(LARGEST_PAGE)));

static char folder[PATH_MAX - 64];
static size_t log_reserved;
/* One mapped page of the file, at `next_offset`. Stretching it maps more of the file without a descriptor. */
static char *cursor;
static u64 next_offset, file_size;
/* Guards the cursor. */
static pthread_mutex_t mutex;
/* Atomic, because shards grow independently. */
static u64 bytes_used;
static u64 limit;
static bool closes_at_fork;
/* Whether the ledger is mapped from a file at present. */
static bool in_file;
static bool for_attaching, is_preparing;

bool storage_is_file(void) { return folder[0]; }

const char *storage_folder(void) { return folder; }
void storage_mark(u32 status) { __atomic_fetch_or(&ledger->status, status, __ATOMIC_RELAXED); }

bool storage_is_used(void) {
    for (int i = 0; i < MAX_RUNTIMES; i++)
        if (LOAD(ledger->runtimes[i].used)) return true;
    return false;
}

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
    if (!storage_is_full()) STORE(ledger->full_because, (u32)error);
    storage_mark(STATUS_FULL);
}

void storage_stop(int error) {
    storage_give_up(error);
    storage_mark(STATUS_STOPPED);
    STORE(gate.open, false);
}

void *storage_private(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Takes disk space for pages that hold nothing yet. The program's own write to a hole on a full disk would kill it
 * with SIGBUS, so the kernel writes first. */
static bool claim(char *start, size_t bytes) {
    if (madvise(start, bytes, POPULATE_WRITE) == 0) return true;
    if (errno != EINVAL) return errno = ENOSPC, false;
    for (char *page = start; page < start + bytes; page += PAGE) {
        if (syscall(SYS_getcpu, page, NULL, NULL) != 0) return errno = ENOSPC, false;
        *(u32 *)page = 0;
    }
    return true;
}

static bool within_limit(u64 bytes) { return ADD(bytes_used, bytes) <= limit; }

bool storage_reserve_log(size_t end) {
    if (end <= log_reserved) return true;
    if (storage_is_full()) return false;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    size_t more = (end - log_reserved + LOG_STEP - 1) / LOG_STEP * LOG_STEP;
    bool ok = log_reserved + more <= LOG_END && within_limit(more);
    if (ok && log_reserved + more > ledger->tables_offset) ok = false, errno = EFBIG;
    char *next = (char *)ledger + log_reserved;
    if (ok && in_file) ok = mprotect(next, more, PROT_READ | PROT_WRITE) == 0 && claim(next, more);
    if (ok) log_reserved += more;
    else storage_give_up(errno);
    return ok;
}

static void *map_from_file(size_t bytes, u32 *page) {
    size_t step = (size_t)getpagesize(), room = (bytes + step - 1) / step * step;
    char *memory = MAP_FAILED;
    pthread_mutex_lock(&mutex);
    if (next_offset + room + step > file_size) errno = EFBIG;
    else memory = mremap(cursor, step, room + step, MREMAP_MAYMOVE);
    if (memory != MAP_FAILED) {
        *page = (u32)(next_offset / PAGE);
        next_offset += room;
        cursor = memory + room;
    }
    pthread_mutex_unlock(&mutex);
    return memory != MAP_FAILED && claim(memory, bytes) ? memory : NULL;
}

void *storage_map(size_t bytes, u32 *page) {
    if (storage_is_full()) return NULL;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    void *memory = NULL;
    *page = 0;
    if (within_limit(bytes)) memory = in_file ? map_from_file(bytes, page) : storage_private(bytes);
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

/* Makes the file as long as the limit on file sizes and the file system allow. The log gets up to half of it. */
static bool set_length(int fd) {
    struct rlimit most = {LARGEST_FILE, LARGEST_FILE};
    getrlimit(RLIMIT_FSIZE, &most);
    file_size = most.rlim_cur < LARGEST_FILE ? most.rlim_cur : LARGEST_FILE;
    while (file_size && ftruncate(fd, (off_t)file_size) != 0) file_size /= 2;
    next_offset = ledger->tables_offset = file_size / 2 < LOG_END ? file_size / 2 / LOG_STEP * LOG_STEP : LOG_END;
    return log_reserved <= next_offset;
}

/* The part of the log that is not in use yet is closed, or gVisor would count it as resident. */
static bool fill_and_map(int fd) {
    size_t used = (size_t)ledger->log_used * LOG_UNIT, step = (size_t)getpagesize();
    int error = set_length(fd) ? EINTR : EFBIG;
    while (error == EINTR) error = posix_fallocate(fd, 0, (off_t)log_reserved);
    if (error) return errno = error, false;
    cursor = mmap(NULL, step, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)next_offset);
    return cursor != MAP_FAILED && madvise(cursor, step, MADV_DONTFORK) == 0 &&
           pwrite(fd, ledger, used, 0) == (ssize_t)used &&
           mmap(ledger, LOG_END, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED &&
           mprotect((char *)ledger + log_reserved, LOG_END - log_reserved, PROT_NONE) == 0;
}

/* Writes the private header and log to a new file and maps that in their place. A file that could not be filled is
 * left empty, with the errno in its name, which tells the reader that this process went unrecorded. */
static bool move_to_file(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    char draft[PATH_MAX], path[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s/%012lld%09ld-%u", folder, (long long)now.tv_sec, now.tv_nsec, ledger->pid);
    int fd = open(draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool ok = in_file = fd >= 0 && fill_and_map(fd);
    int error = errno;
    if (fd >= 0) close(fd);
    if (ok) return snprintf(path, sizeof path, "%s.ledger", draft), rename(draft, path) == 0;
    unlink(draft);
    snprintf(path, sizeof path, "%s.errno%d.ledger", draft, error);
    /* Where not even an empty file can be made, one has been made in advance. */
    snprintf(draft, sizeof draft, "%s/spare", folder);
    if (mknod(path, S_IFREG | 0600, 0) != 0) rename(draft, path);
    return false;
}

static bool begin(void) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    ledger->pid = (u32)getpid();
    ledger->tables_offset = LOG_END;
    bytes_used = log_reserved;
    if (for_attaching) return true;
    if (storage_is_file() && !move_to_file()) return false;
    STORE(gate.open, !(ledger->status & STATUS_STOPPED));
    return true;
}

static void read_command(void) {
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    if (read(fd, ledger->command, sizeof ledger->command - 1) < 0) ledger->command[0] = 0;
    close(fd);
}

/* With a guard at each end, so that the kernel never joins it to a mapping that a scan must read. */
static ledger_header *map_log(void) {
    size_t guard = (size_t)getpagesize();
    char *room = mmap(NULL, LOG_END + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED || mprotect(room + guard, LOG_END, PROT_READ | PROT_WRITE) != 0) return NULL;
    return (ledger_header *)(room + guard);
}

bool storage_open(const char *directory) {
    if (directory && strlen(directory) >= sizeof folder) return false;
    strcpy(folder, directory ? directory : "");
    const char *setting = getenv("ORTPROBE_LEDGER_MB");
    limit = setting && atoll(setting) > 0 ? (u64)atoll(setting) << 20 : DEFAULT_LIMIT;
    if (!(ledger = map_log())) return false;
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
    if ((size_t)copy->log_used * LOG_UNIT > log_reserved)
        log_reserved = ((size_t)copy->log_used * LOG_UNIT / LOG_STEP + 1) * LOG_STEP;
    /* What the parent has opened since the fork is still closed here. */
    if (mprotect(ledger, log_reserved, PROT_READ | PROT_WRITE) != 0) return false;
    memcpy(copy + 1, ledger + 1, (size_t)copy->log_used * LOG_UNIT - sizeof *copy);
    if (mremap(copy, LOG_END, LOG_END, MREMAP_MAYMOVE | MREMAP_FIXED, ledger) == MAP_FAILED) return false;
    in_file = is_preparing = false;
    cursor = NULL;
    ledger->status &= STATUS_FULL | STATUS_STOPPED | STATUS_UNHOOKED | STATUS_SANITIZER | STATUS_NO_ARENA | STATUS_MMAP_THRESHOLD;
    ledger->unmodelled_calls = ledger->crash_signal = ledger->first_run = 0;
    ledger->exit_stack = ledger->last_sample = ledger->out_of_descriptors_at = 0;
    ledger->keeper = ledger->keeper_error = ledger->client_blocks = ledger->parked = ledger->forked_at = 0;
    memset(ledger->requests, 0, sizeof ledger->requests);
    memset(ledger->inherited_releases, 0, sizeof ledger->inherited_releases);
    if (storage_is_used()) ledger->inherits_from = ledger->pid;
    for (int i = 0; i < MAX_RUNTIMES; i++) ledger->runtimes[i].used = 0;
    return true;
}

void storage_restart(void) { begin(); }

void storage_set_preparing(bool preparing) {
    for_attaching = true;
    STORE(is_preparing, preparing);
}

bool storage_is_preparing(void) { return LOAD(is_preparing); }
bool storage_is_for_attaching(void) { return for_attaching; }
void storage_set_gate(bool open) { PUBLISH(gate.open, open); }

/* Leaves out the young blocks, which are empty, so that their pages are never touched. */
static bool move_to_memory(void) {
    if (cursor && cursor != MAP_FAILED) munmap(cursor, (size_t)getpagesize());
    cursor = NULL;
    ledger->tables_offset = LOG_END;
    if (!in_file) return true;
    ledger_header *copy = storage_private(LOG_END);
    if (!copy) return false;
    memcpy(copy, ledger, offsetof(ledger_header, young));
    memcpy(copy + 1, ledger + 1, (size_t)ledger->log_used * LOG_UNIT - sizeof *copy);
    in_file = mremap(copy, LOG_END, LOG_END, MREMAP_MAYMOVE | MREMAP_FIXED, ledger) == MAP_FAILED;
    if (in_file) munmap(copy, LOG_END);
    return !in_file;
}

bool storage_move(const char *directory) {
    if (!directory) return move_to_memory();
    snprintf(folder, sizeof folder, "%s", directory);
    return move_to_file();
}
