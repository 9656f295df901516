#include "hooks/own_crash.h"

#include <unistd.h>
#include <unwind.h>

#include "calls/call_context.h"
#include "linker/modules.h"

/* The tracer reads the start of an array or the members of a small struct, within this many bytes of an argument. */
enum { NEAR_ARGUMENT = 256, LOWEST_POINTER = 4096 };

typedef struct {
    bool in_system; /* the frames since the latest signal are all in the C or C++ runtime */
    word pc;        /* the result: where the tracer was, or 0 */
} search;

static _Unwind_Reason_Code look_at_frame(struct _Unwind_Context *context, void *state) {
    search *s = state;
    int interrupted;
    word pc = _Unwind_GetIPInfo(context, &interrupted);
    if (!interrupted && !s->in_system) return _URC_NO_REASON;
    const module *m = module_at(pc - !interrupted);
    /* A hook also passes the program's calls on to the C library, such as a `free`. It is not busy meanwhile. */
    if (m && m->is_tracer && (interrupted || self.busy)) s->pc = pc + (word)interrupted;
    s->in_system = m && m->flags & MODULE_SYSTEM;
    /* Beyond the C library may lie a handler that has raised the signal again, and beyond that the first fault. */
    return s->pc || (interrupted && !s->in_system) ? _URC_END_OF_STACK : _URC_NO_REASON;
}

/* The tracer reads some arguments before ORT does. ORT would have faulted on a bad one too. */
static bool is_callers_pointer(word address) {
    const call *c = self.call;
    if (!c || c->releases || !address) return false;
    frame *f = (frame *)((word)c->from - offsetof(frame, from));
    for (int i = 0; i < MAX_ARGUMENTS; i++) {
        word value = *argument(f, i);
        if (address == value || (value >= LOWEST_POINTER && address - value < NEAR_ARGUMENT)) return true;
    }
    return false;
}

bool own_crash_note(int number, const siginfo_t *info, bool noted) {
    /* The tracer never aborts. malloc does, in whatever code finds the heap damaged. */
    if (number == SIGABRT || (u32)getpid() != ledger->pid) return false;
    search found = {0};
    _Unwind_Backtrace(look_at_frame, &found);
    if (!found.pc || is_callers_pointer((word)info->si_addr)) return false;
    if (!noted) {
        /* The exchange settles which of two faulting threads is reported. */
        if (__atomic_exchange_n(&ledger->crash_signal, (u32)number, __ATOMIC_RELAXED)) return true;
        /* No site is made for the call, since this thread may hold the log's lock. */
        ledger->crash_call = self.call ? self.call->site : 0;
    }
    ledger->crash_frames[0] = site_frame(found.pc);
    ledger->crash_depth = 1;
    storage_mark(STATUS_OWN_CRASH | STATUS_USED);
    return true;
}
