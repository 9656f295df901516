#include "ledger/moments.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "arch/seccomp.h"
#include "ledger/handle_table.h"
#include "ledger/os_table.h"

/* A peak is noted when it is higher than the last by one part in this many. */
enum { PEAK_STEP = 32 };

static bool is_ready_wanted, is_peak_wanted;
/* One thread notes a moment, and the others go on. It guards the next two, and comes before every other lock. */
static pthread_mutex_t mutex;
static int noting;
static u64 next_peak;

void moments_start(bool notes_ready) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    is_ready_wanted = notes_ready;
    next_peak = 0;
}

#if __GLIBC_PREREQ(2, 33)
u64 moments_malloc_free(void) { return mallinfo2().fordblks; }
#else
/* mallinfo wraps around at 4 GB, and a build for an old glibc may run on one that has mallinfo2. */
struct mallinfo2 {
    size_t before[8], fordblks, keepcost;
};
extern struct mallinfo2 mallinfo2(void) __attribute__((weak));

u64 moments_malloc_free(void) { return mallinfo2 ? mallinfo2().fordblks : (unsigned)mallinfo().fordblks; }
#endif

static moment read_kernel(void) {
    char text[128] = "";
    unsigned long resident = 0, shared = 0, page = (unsigned long)getpagesize();
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, text, sizeof text - 1) > 0) sscanf(text, "%*u %lu %lu", &resident, &shared);
    if (fd >= 0) close(fd);
    moment now = {.resident = resident * page, .shared = shared * page, .loads = LOAD(ledger->loads)};
    now.ledger_bytes = (u64)LOAD(ledger->log_used) * LOG_UNIT;
    for (size_t i = 0; i < ALL_SHARDS; i++) now.ledger_bytes += (u64)LOAD(shard_at(i)->pages) * 4096;
    return now;
}

static u32 kilobytes(u64 bytes) { return (int64_t)bytes < 0 ? 0 : (u32)((bytes + 512) >> 10); }

/* Slower than mincore. A process that has changed its user may not read this file, and then all of the range counts. */
static u64 resident_by_page_map(word start, u64 size) {
    static u64 entries[2048];
    int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return size;
    word page = (word)getpagesize(), end = (start + size) / page;
    u64 pages = 0;
    for (word at = start / page; at < end; at += LENGTH(entries)) {
        word count = end - at < LENGTH(entries) ? end - at : LENGTH(entries);
        ssize_t got = pread(fd, entries, count * sizeof *entries, (off_t)(at * sizeof *entries));
        for (ssize_t i = 0; i < got / (ssize_t)sizeof *entries; i++) pages += entries[i] >> 63;
    }
    close(fd);
    return pages * page;
}

static u64 resident_bytes(word start, u64 size) {
    if (has_seccomp_filter()) return resident_by_page_map(start, size);
    static unsigned char present[4096];
    word page = (word)getpagesize(), end = start + size;
    u64 pages = 0;
    for (word at = start & -page; at < end; at += LENGTH(present) * page) {
        word length = end - at < LENGTH(present) * page ? end - at : LENGTH(present) * page;
        if (mincore((void *)at, length, present)) break;
        for (word i = 0; i < length / page; i++) pages += present[i] & 1;
    }
    return pages * page;
}

/* What a block's record stands for, in a process of this size. */
static u64 resident_in_block(word address, u64 packed, u64 process) {
    u64 size = block_size(packed);
    if (size < MEASURED_BLOCK) return size * block_weight(packed);
    return size > RESERVATION * process ? 0 : resident_bytes(address, size);
}

static void note_block(word address, u64 packed, u64 process) {
    site_at(block_site(packed))->noted[noting].kilobytes += kilobytes(resident_in_block(address, packed, process));
}

static bool is_hosts_region(const site_key *key) { return (key->traits & (TRAIT_REGION | TRAIT_DEVICE)) == TRAIT_REGION; }

static void note_site(site *s) {
    const site_key *key = (const site_key *)(s + 1);
    bool is_measured = is_hosts_region(key) || key->kind == SITE_APPLICATION || key->kind == SITE_SHARED;
    s->noted[noting] = (noted_amount){LOAD(s->live_count), is_measured ? 0 : kilobytes(LOAD(s->live_bytes))};
}

static void note(int which, moment now) {
    noting = which;
    intern_lock();
    intern_visit_sites(note_site);
    intern_unlock();
    /* Much of a region may never have been touched. */
    shard *system = system_lock();
    FOR_EACH_RECORD(system_record, r, system)
        if (system_kind(r) == SITE_ARENA && is_hosts_region(key_of(r->site)))
            site_at(r->site)->noted[which].kilobytes += kilobytes(resident_bytes(system_number(r), r->size));
    system_unlock();
    for (shard *s = ledger->application; s < ledger->application + SHARDS; s++) {
        spin_lock(&s->lock);
        FOR_EACH_RECORD(block_record, r, s) note_block(~r->key, r->packed, now.resident);
        spin_unlock(&s->lock);
    }
    spin_lock(&ledger->sessions->lock);
    FOR_EACH_RECORD(session_record, r, ledger->sessions) r->noted_alive[which] = r->alive;
    spin_unlock(&ledger->sessions->lock);
    ledger->moments[which] = now;
}

void moments_note_beginning(void) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    ledger->beginning = read_kernel();
}

void moments_note_ready(void) {
    if (!is_ready_wanted || LOAD(ledger->is_ready)) return;
    INSIDE_TRACER;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    pthread_mutex_lock(&mutex);
    if (!ledger->is_ready) {
        STORE(ledger->is_ready, true);
        blocks_age_all();
        handles_count_all();
        moment now = read_kernel();
        now.malloc_free = moments_malloc_free();
        note(MOMENT_READY, now);
    }
    pthread_mutex_unlock(&mutex);
}

void moments_restart_peak(void) {
    pthread_mutex_lock(&mutex);
    STORE(is_peak_wanted, true);
    STORE(next_peak, 0);
    ledger->moments[MOMENT_PEAK] = (moment){0};
    pthread_mutex_unlock(&mutex);
}

COLD void moments_look_for_peak(word address, u64 packed) {
    self.freed = 0;
    if (!(storage_is_file() || LOAD(is_peak_wanted)) || LOAD(ledger->status) & STATUS_EXITING) return;
    INSIDE_TRACER;
    /* The kernel's own peak needs no descriptor, and says whether there is anything new. */
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage)) return;
    u64 highest = (u64)usage.ru_maxrss << 10;
    if (highest < LOAD(next_peak) || pthread_mutex_trylock(&mutex)) return;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    STORE(next_peak, highest + highest / PEAK_STEP);
    moment now = read_kernel();
    if (now.resident > ledger->moments[MOMENT_PEAK].resident) {
        note(MOMENT_PEAK, now);
        if (packed && !(key_of(block_site(packed))->traits & TRAIT_REGION)) note_block(address, packed, now.resident);
    }
    pthread_mutex_unlock(&mutex);
}
