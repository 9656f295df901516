#include "hooks/static_init.h"

#include "ledger/thread.h"
#include "linker/got_patch.h"

typedef word (*guard_function)(word, word);

static word on_guard_acquire(word guard, UNUSED word second, UNUSED word third, const binding *b) {
    word must_initialise = ((guard_function)b->original)(guard, 0);
    if ((int)must_initialise) self.initialising++;
    return must_initialise;
}

static word on_guard_end(word guard, UNUSED word second, UNUSED word third, const binding *b) {
    /* The guard may have been taken before the hook was in place. */
    if (self.initialising) self.initialising--;
    return ((guard_function)b->original)(guard, 0);
}

static void restore(const u8 *depth) { self.initialising = *depth; }

static word on_once(word control, word function, UNUSED word third, const binding *b) {
    ON_LEAVING(restore) UNUSED const u8 depth = self.initialising++;
    return ((guard_function)b->original)(control, function);
}

void statics_start(void) {
    imports_add("__cxa_guard_acquire", DIRECT(on_guard_acquire), 0, HOOK_ONLY_IN_RUNTIMES);
    imports_add("__cxa_guard_release", DIRECT(on_guard_end), 0, HOOK_ONLY_IN_RUNTIMES);
    imports_add("__cxa_guard_abort", DIRECT(on_guard_end), 0, HOOK_ONLY_IN_RUNTIMES);
    imports_add("pthread_once", DIRECT(on_once), 0, HOOK_ONLY_IN_RUNTIMES);
}
