#include "linker/stubs.h"

#include <pthread.h>

_Static_assert(sizeof(binding) == BINDING_SIZE, "the stubs step through the bindings");

binding bindings[STUB_COUNT] __attribute__((aligned(64), used));

/* Guards which stubs are taken. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* For each kind of route. */
static const size_t first[2] = {0, FIRST_DIRECT_STUB};
static size_t first_free[2] = {0, FIRST_DIRECT_STUB}, high_water[2] = {0, FIRST_DIRECT_STUB};
/* Read without the lock, because allocators are hooked on the hot path. A stale entry fails the comparison. */
static binding *recent[1024];

void stubs_restart(void) { mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

static binding *take(route how, word original, word data, word anchor) {
    size_t *next = &first_free[how.direct], end = how.direct ? STUB_COUNT : FIRST_DIRECT_STUB;
    while (*next < end && bindings[*next].anchor) ++*next;
    if (*next == end) return NULL;
    if (*next == high_water[how.direct]) high_water[how.direct]++;
    bindings[*next] = (binding){how.handler, original, data, anchor};
    return &bindings[*next];
}

binding *stub_new(route how, word original, word data, word anchor) {
    pthread_mutex_lock(&mutex);
    /* The low bit keeps stub_shared() from handing it out. */
    binding *b = take(how, original, data, anchor | 1);
    pthread_mutex_unlock(&mutex);
    return b;
}

static bool serves(const binding *b, route how, word original, word data) {
    return b->handler == how.handler && b->original == original && b->data == data &&
           b->anchor == (original & ~(word)1);
}

binding *stub_shared(route how, word original, word data) {
    binding **hint = &recent[mix(mix((word)how.handler, original), data) % LENGTH(recent)], *b = OBSERVE(*hint);
    if (b && serves(b, how, original, data)) return b;
    pthread_mutex_lock(&mutex);
    binding *end = bindings + high_water[how.direct];
    for (b = bindings + first[how.direct]; b < end && !serves(b, how, original, data);) b++;
    if (b == end) b = take(how, original, data, original & ~(word)1);
    pthread_mutex_unlock(&mutex);
    PUBLISH(*hint, b);
    return b;
}

void stubs_forget(word start, word end) {
    pthread_mutex_lock(&mutex);
    for (int kind = 0; kind < 2; kind++)
        for (size_t i = first[kind]; i < high_water[kind]; i++)
            if (bindings[i].anchor >= start && bindings[i].anchor < end) {
                bindings[i].anchor = 0;
                if (i < first_free[kind]) first_free[kind] = i;
            }
    pthread_mutex_unlock(&mutex);
}
