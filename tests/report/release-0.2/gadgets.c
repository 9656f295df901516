/* A user's library, whose handles ortprobe knows from pairs.toml. The stored reports name it: do not edit. */
#include <stddef.h>

static char memory[1 << 16];
static size_t used;

int gadget_alloc(void** out, size_t bytes) {
    *out = memory + used;
    used += bytes;
    return 0;
}

void gadget_free(void* start, size_t bytes) { (void)start, (void)bytes; }
