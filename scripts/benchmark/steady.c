/* steady LIBRARY BLOCKS SECONDS: a healthy server with that many small blocks of its own, under a steady load.
 *
 * It prints "slowest NANOSECONDS": the longest time from the end of one request to the end of the next.
 */
#include <time.h>

#include "harness.h"

enum { BLOCK_BYTES = 24, LISTS = 1000, PAUSE_NANOSECONDS = 1000000 };

void **lists[LISTS];

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static void build_index(long blocks) {
    for (long i = 0; i < blocks; i++) {
        void **entry = malloc(BLOCK_BYTES);
        if (!entry) die("out of memory");
        *entry = lists[i % LISTS];
        lists[i % LISTS] = entry;
    }
}

int main(int argc, char **argv) {
    if (argc != 4) die("usage: steady LIBRARY BLOCKS SECONDS");
    open_runtime(argv[1]);
    build_index(atol(argv[2]));
    double last = nanoseconds(), end = last + atof(argv[3]) * 1e9, slowest = 0;
    while (last < end) {
        nanosleep(&(struct timespec){0, PAUSE_NANOSECONDS}, NULL);
        api->ReleaseValue(create_small_tensor());
        double now = nanoseconds();
        if (now - last > slowest) slowest = now - last;
        last = now;
    }
    printf("slowest %.0f\n", slowest);
    close_runtime();
    return 0;
}
