#include "stubs.h"

#include <pthread.h>

_Static_assert(sizeof(binding) == BINDING_SIZE, "the stubs step through the bindings");

binding bindings[STUB_COUNT] __attribute__((aligned(64), used));

/* Guards which stubs are taken. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static word anchors[STUB_COUNT];
static size_t first_free, high_water;
/* Read without the lock, because allocators are hooked on the hot path. A stale entry fails the comparison. */
static binding *recent[1024];

void stubs_lock(void) { pthread_mutex_lock(&mutex); }
void stubs_unlock(void) { pthread_mutex_unlock(&mutex); }

static binding *take(route how, word original, word data, word anchor) {
    while (first_free < STUB_COUNT && anchors[first_free]) first_free++;
    if (first_free == STUB_COUNT) return NULL;
    if (first_free == high_water) high_water++;
    anchors[first_free] = anchor;
    bindings[first_free] = (binding){how.enter, how.handler, original, data};
    return &bindings[first_free];
}

binding *stub_new(route how, word original, word data, word anchor) {
    stubs_lock();
    /* The low bit keeps stub_shared() from handing it out. */
    binding *b = take(how, original, data, anchor | 1);
    stubs_unlock();
    return b;
}

static bool serves(const binding *b, route how, word original, word data) {
    return b->handler == how.handler && b->original == original && b->data == data &&
           anchors[b - bindings] == (original & ~(word)1);
}

binding *stub_shared(route how, word original, word data) {
    binding **hint = &recent[mix(mix((word)how.handler, original), data) % LENGTH(recent)], *b = OBSERVE(*hint);
    if (b && serves(b, how, original, data)) return b;
    stubs_lock();
    for (b = bindings; b < bindings + high_water && !serves(b, how, original, data);) b++;
    if (b == bindings + high_water) b = take(how, original, data, original & ~(word)1);
    stubs_unlock();
    PUBLISH(*hint, b);
    return b;
}

void stubs_forget(word start, word end) {
    stubs_lock();
    for (size_t i = high_water; i--;)
        if (anchors[i] >= start && anchors[i] < end) {
            anchors[i] = 0;
            if (i < first_free) first_free = i;
        }
    stubs_unlock();
}
