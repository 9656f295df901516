/* Follows the lists of chunks that glibc's malloc holds free, for ortprobe/system/glibc_heap.py.
 *
 * It runs in whichever process reads, and has no part in recording. ORT frees some 70,000 small blocks as it ends,
 * and in Python following those takes longer than a short program runs. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/base.h"

/* Where `malloc_state` has its members, in words. It has been like this since glibc 2.27. */
enum { FASTBINS = 2, TOP = 12, BINS = 14, BIN_COUNT = 127 };
/* A chunk's words. The first belongs to the block before it while that is in use. */
enum { SIZE = 8, FORWARD = 16, BACK = 24, HEADER = 16, FLAGS = 7, SMALLEST = 32 };
enum { PAGE = 4096, PAGES = 512 };

typedef struct {
    word start, end;
} range;

typedef struct {
    int fd;
    range *out;
    size_t room, found;
    word addresses[PAGES]; /* of the pages below, plus 1 */
    word pages[PAGES][PAGE / sizeof(word)];
} walk;

static bool read_word(walk *w, word address, word *value) {
    if (address % sizeof(word)) return false;
    word page = address / PAGE * PAGE, slot = address / PAGE % PAGES;
    if (w->addresses[slot] != page + 1) {
        w->addresses[slot] = pread(w->fd, w->pages[slot], PAGE, (off_t)page) == PAGE ? page + 1 : 0;
        if (!w->addresses[slot]) return false;
    }
    return *value = w->pages[slot][address % PAGE / sizeof(word)], true;
}

/* 0 if there is no chunk. */
static word size_of(walk *w, word chunk) {
    word size;
    return chunk && chunk % 16 == 0 && read_word(w, chunk + SIZE, &size) ? size & ~(word)FLAGS : 0;
}

static void add(walk *w, word chunk, word size) {
    if (size > HEADER && w->found++ < w->room) w->out[w->found - 1] = (range){chunk + HEADER, chunk + size};
}

/* A bin's chunks link back, starting with its `head`. A fastbin has no head, and chunks of `only_size`. */
static void follow(walk *w, word chunk, word head, word only_size) {
    size_t before = w->found;
    word previous = head, landmark = 0, size, link;
    for (size_t steps = 1; chunk != head && (size = size_of(w, chunk)); steps++) {
        if (head ? !read_word(w, chunk + BACK, &link) || link != previous : size != only_size) return;
        /* Brent's test. A list that is being changed may go in a circle, and then nothing in it is sure. */
        if (chunk == landmark) {
            w->found = before;
            return;
        }
        if (!(steps & (steps - 1))) landmark = chunk;
        if (!read_word(w, chunk + FORWARD, &link)) return;
        add(w, chunk, size);
        previous = chunk;
        /* From glibc 2.32 a fastbin's link is mixed with its own address. */
        chunk = head || size_of(w, link) == only_size ? link : link ^ (chunk + FORWARD) >> 12;
    }
}

static void follow_arena(walk *w, word arena) {
    for (word index = FASTBINS, chunk; index < BINS + 2 * BIN_COUNT; index++) {
        word address = arena + index * sizeof(word);
        if (!read_word(w, address, &chunk)) return;
        if (index < TOP) follow(w, chunk, 0, SMALLEST + 16 * (index - FASTBINS));
        else if (index == TOP) add(w, chunk, size_of(w, chunk));
        else if (index >= BINS && index % 2 == 0) follow(w, chunk, address - FORWARD, 0);
    }
}

/* Reads through `fd`, which is /proc/PID/mem. Returns how many ranges there are, of which the first `room` are stored;
 * or -1 if memory has run out. */
EXPORT ssize_t ortprobe_free_ranges(const word *arenas, size_t arena_count, int fd, range *out, size_t room) {
    /* Unmapped afterwards: in a process that scans itself, a copy of a page would count as pointers. */
    walk *w = mmap(NULL, sizeof *w, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (w == MAP_FAILED) return -1;
    w->fd = fd;
    w->out = out;
    w->room = room;
    for (size_t i = 0; i < arena_count; i++) follow_arena(w, arenas[i]);
    ssize_t found = (ssize_t)w->found;
    munmap(w, sizeof *w);
    return found;
}
