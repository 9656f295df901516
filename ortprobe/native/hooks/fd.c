/* File descriptors, including those inside a FILE or DIR. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "hooks/os_resources.h"

/* Where a function has its descriptor. */
enum { PLAIN, IN_FILE, IN_DIRECTORY, PAIR_FIRST, PAIR_FOURTH, IF_DUPLICATING };
enum { SHAPE_SHIFT = IMPORTER_BITS, BY_PATH = 1 << 5, NAME_SHIFT = 8 };

static int shape_of(const binding *b) { return b->data >> SHAPE_SHIFT & 7; }

static int descriptor_in(word value, int shape) {
    if (shape == IN_FILE) return value ? fileno((FILE *)value) : -1;
    if (shape == IN_DIRECTORY) return value ? dirfd((DIR *)value) : -1;
    return (int)value;
}

static u64 identity(int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 ? mix(status.st_dev, status.st_ino) | 1 : 0;
}

static void opened(int fd, creation created) {
    system_record record = {.extra = identity(fd)};
    system_read_path(fd, &record);
    system_add(SITE_FD, (word)fd, &record, created);
}

/* A FILE's own memory belongs to its descriptor. `open` is a cancellation point, so this may unwind. */
static word call_unrecorded(frame *f, const binding *b) {
    INSIDE_TRACER;
    return call_original(f, b);
}

static word on_open(frame *f, const binding *b) {
    int shape = shape_of(b), command = (int)f->registers[1];
    u16 traits;
    if (shape == IF_DUPLICATING && command != F_DUPFD && command != F_DUPFD_CLOEXEC) return pass_through(f, b);
    if (!system_wanted(b->data, b->data & BY_PATH, &traits) || !system_recording()) return pass_through(f, b);
    word result = shape == IN_FILE || shape == IN_DIRECTORY ? call_unrecorded(f, b) : call_original(f, b);
    int saved = errno, fd = descriptor_in(result, shape);
    if (fd < 0 && (saved == EMFILE || saved == ENFILE) && !LOAD(ledger->out_of_descriptors_at))
        STORE(ledger->out_of_descriptors_at, LOAD(site_at(ledger->any_call)->ticks));
    if (fd >= 0) {
        creation created = creation_here(SITE_FD, (u32)(b->data >> NAME_SHIFT), traits, &f->from);
        const int *pair = shape == PAIR_FIRST    ? (int *)f->registers[0]
                          : shape == PAIR_FOURTH ? (int *)f->registers[3]
                                                 : NULL;
        opened(pair ? pair[0] : fd, created);
        if (pair) opened(pair[1], created);
    }
    errno = saved;
    return result;
}

static word on_close(frame *f, const binding *b) {
    int saved = errno, fd = system_recording() ? descriptor_in(f->registers[0], shape_of(b)) : -1;
    if (fd >= 0) system_remove(SITE_FD, (word)fd);
    errno = saved;
    return pass_through(f, b);
}

void descriptors_verify(void) {
    shard *s = system_lock();
    /* A removal moves records, so the search starts again after each. */
    for (bool removed = true; removed;) {
        removed = false;
        FOR_EACH_RECORD(system_record, r, s) {
            if (system_kind(r) != SITE_FD || identity((int)system_number(r)) == r->extra) continue;
            system_end(r);
            removed = true;
            break;
        }
    }
    system_unlock();
}

void descriptors_start(void) {
    static const struct {
        const char *symbol, *name;
        word shape, by_path;
    } openers[] = {
        {"open", "open", PLAIN, BY_PATH},
        {"open64", "open", PLAIN, BY_PATH},
        {"__open_2", "open", PLAIN, BY_PATH},
        {"__open64_2", "open", PLAIN, BY_PATH},
        {"openat", "openat", PLAIN, BY_PATH},
        {"openat64", "openat", PLAIN, BY_PATH},
        {"__openat_2", "openat", PLAIN, BY_PATH},
        {"__openat64_2", "openat", PLAIN, BY_PATH},
        {"creat", "creat", PLAIN, BY_PATH},
        {"creat64", "creat", PLAIN, BY_PATH},
        {"fopen", "fopen", IN_FILE, BY_PATH},
        {"fopen64", "fopen", IN_FILE, BY_PATH},
        {"tmpfile", "tmpfile", IN_FILE, 0},
        {"tmpfile64", "tmpfile", IN_FILE, 0},
        {"opendir", "opendir", IN_DIRECTORY, BY_PATH},
        {"fcntl", "fcntl", IF_DUPLICATING, 0},
        {"fcntl64", "fcntl", IF_DUPLICATING, 0},
        {"pipe", "pipe", PAIR_FIRST, 0},
        {"pipe2", "pipe2", PAIR_FIRST, 0},
        {"socketpair", "socketpair", PAIR_FOURTH, 0},
    };
    static const char *const plain[] = {
        "socket",       "accept",   "accept4",        "dup",      "eventfd",      "epoll_create",  "epoll_create1",
        "memfd_create", "shm_open", "timerfd_create", "signalfd", "inotify_init", "inotify_init1", "mkstemp",
        "mkstemp64",    "mkostemp", "mkostemp64",
    };
    u32 flags = HOOK_NOT_IN_ALLOCATORS | HOOK_TELLS_OWNER;
    for (size_t i = 0; i < LENGTH(openers); i++)
        imports_add(openers[i].symbol, FRAMED(on_open),
                    (word)intern_text(openers[i].name) << NAME_SHIFT | openers[i].by_path |
                        openers[i].shape << SHAPE_SHIFT,
                    flags);
    for (size_t i = 0; i < LENGTH(plain); i++)
        imports_add(plain[i], FRAMED(on_open), (word)intern_text(plain[i]) << NAME_SHIFT, flags);
    imports_add("close", FRAMED(on_close), PLAIN << SHAPE_SHIFT, HOOK_NOT_IN_ALLOCATORS);
    imports_add("fclose", FRAMED(on_close), IN_FILE << SHAPE_SHIFT, HOOK_NOT_IN_ALLOCATORS);
    imports_add("closedir", FRAMED(on_close), IN_DIRECTORY << SHAPE_SHIFT, HOOK_NOT_IN_ALLOCATORS);
}
