#include "managed/managed.h"

#include "hooks/exit_and_crash.h"
#include "ledger/watcher.h"
#include "linker/elf_image.h"

enum { WAYS = 8, ID_BITS = 24, IN_FINALIZER = 1 << ID_BITS, PLACE_BITS = ID_BITS + 1 };

/* The top of a stack's hash above its place. One word each, so threads share it without a lock. */
static u64 known[1 << 15] __attribute__((aligned(64)));

static bool recall(u64 hash, managed_place *place) {
    for (size_t way = 0; way < WAYS; way++) {
        u64 entry = OBSERVE(known[hash % LENGTH(known) ^ way]);
        if (!entry || (entry ^ hash) >> PLACE_BITS) continue;
        *place = (managed_place){entry & (IN_FINALIZER - 1), entry & IN_FINALIZER, false};
        return true;
    }
    return false;
}

static void remember(u64 hash, managed_place place) {
    size_t home = hash % LENGTH(known), slot = home ^ (hash >> 20) % WAYS;
    for (size_t way = WAYS; way--;)
        if (!LOAD(known[home ^ way])) slot = home ^ way;
    PUBLISH(known[slot], hash >> PLACE_BITS << PLACE_BITS | (place.in_finalizer ? IN_FINALIZER : 0) | place.text);
}

u32 managed_place_of(const call *c, u64 hash, managed_place (*name)(const call *, const void *), const void *stack) {
    managed_place place;
    if (UNLIKELY(!recall(hash, &place))) {
        INSIDE_TRACER;
        KEEP_ERRNO_AND_DEFER_CANCEL;
        remember(hash, place = name(c, stack));
    }
    if (UNLIKELY(place.in_shutdown)) process_begin_shutdown(REQUEST_SHUTDOWN);
    self.collecting = place.in_finalizer;
    return place.text;
}

static bool may_delete_code;

void managed_keep_code(void) {
    if (LOAD(may_delete_code)) watcher_ask(REQUEST_KEEP_CODE);
}

void managed_notice(const module *m) {
    if (!watching) return;
    if (image_defines(m, "JNI_CreateJavaVM") || image_defines(m, "_cgo_topofstack")) STORE(may_delete_code, true);
    java_notice(m);
    dotnet_notice(m);
    ruby_notice(m);
}
