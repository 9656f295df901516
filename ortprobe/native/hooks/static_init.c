#include "hooks/static_init.h"

#include "ledger/thread.h"
#include "linker/got_patch.h"

typedef word (*guard_function)(word, word);

static void enter(const caller *from) {
    self.in_statics++;
    if (!self.initialising && module_flags_at(from->pc) & MODULE_RUNTIME) self.initialising = self.in_statics;
}

static void leave(UNUSED const bool *unused) {
    if (self.initialising == self.in_statics) self.initialising = 0;
    /* The guard may have been taken before the hook was in place. */
    if (self.in_statics) self.in_statics--;
}

static word on_guard_acquire(word guard, UNUSED word second, UNUSED word third, const binding *b) {
    word must_initialise = ((guard_function)b->original)(guard, 0);
    if ((int)must_initialise) enter(CALLER());
    return must_initialise;
}

static word on_guard_end(word guard, UNUSED word second, UNUSED word third, const binding *b) {
    leave(NULL);
    return ((guard_function)b->original)(guard, 0);
}

static word on_once(word control, word function, UNUSED word third, const binding *b) {
    enter(CALLER());
    ON_LEAVING(leave) UNUSED const bool entered = true;
    return ((guard_function)b->original)(control, function);
}

void statics_start(void) {
    imports_add("__cxa_guard_acquire", DIRECT(on_guard_acquire), 0, HOOK_NOT_IN_SYSTEM);
    imports_add("__cxa_guard_release", DIRECT(on_guard_end), 0, HOOK_NOT_IN_SYSTEM);
    imports_add("__cxa_guard_abort", DIRECT(on_guard_end), 0, HOOK_NOT_IN_SYSTEM);
    imports_add("pthread_once", DIRECT(on_once), 0, HOOK_NOT_IN_SYSTEM);
}
