#include "hooks/exit_and_crash.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include "calls/nodes.h"
#include "hooks/os_resources.h"
#include "hooks/own_crash.h"

extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
extern void *__dso_handle;

static void on_exit_begun(UNUSED void *unused) {
    if (system_recording()) storage_mark(STATUS_EXITING);
}

static word on_exit_called(frame *f, const binding *b) {
    on_exit_begun(NULL);
    return pass_through(f, b);
}

/* Tells the scan for pointers that this thread has nothing in flight, and where the live part of its stack ends. */
INLINE void note_last_thread(void) {
    __builtin_unwind_init(); /* puts the registers on the stack */
    ledger->exit_stack = (word)__builtin_alloca(1);
    arch_forget_registers();
    if (self.slot && !self.call) self.slot->making = 0;
}

static word on_immediate_exit(frame *f, const binding *b) {
    if (!system_recording()) return pass_through(f, b);
    note_last_thread();
    return call_original(f, b);
}

static __attribute__((destructor)) void on_exit_handlers(void) {
    if (!system_recording()) return;
    note_last_thread();
    descriptors_verify();
    storage_mark(STATUS_EXITING | STATUS_FINISHED);
}

static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *reached_fault) {
    int interrupted;
    word pc = _Unwind_GetIPInfo(context, &interrupted);
    *(bool *)reached_fault |= interrupted;
    if (!*(bool *)reached_fault) return _URC_NO_REASON;
    const module *m = module_at(pc);
    /* Beyond the frame that holds the API call, the call's own site has the stack. */
    if (self.call && _Unwind_GetCFA(context) > (word)self.call) return _URC_END_OF_STACK;
    if (m && m->flags & (MODULE_INTERPRETER | MODULE_FFI) && ledger->crash_depth) return _URC_END_OF_STACK;
    if (m && !m->is_tracer) ledger->crash_frames[ledger->crash_depth++] = site_frame(pc + (word)interrupted);
    return ledger->crash_depth < MAX_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Stands in for the default action, also when a later handler calls it. */
static void on_fault(int number, siginfo_t *info, UNUSED void *context) {
    signal(number, SIG_DFL);
    bool noted = system_recording() && !__atomic_exchange_n(&ledger->crash_signal, (u32)number, __ATOMIC_RELAXED);
    if (noted) ledger->crash_call = call_current().site;
    if (!own_crash_note(number, info, noted) && noted) {
        bool reached_fault = false;
        _Unwind_Backtrace(note_frame, &reached_fault);
        ledger->crash_node = nodes_record_current();
    }
    raise(number);
}

void process_start(void) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
    struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_ONSTACK | SA_SIGINFO}, theirs;
    for (size_t i = 0; i < LENGTH(faults); i++)
        if (sigaction(faults[i], NULL, &theirs) == 0 && theirs.sa_handler == SIG_DFL) sigaction(faults[i], &ours, NULL);
    /* exit() runs its thread's thread_local destructors before any other handler. */
    if (syscall(SYS_gettid) == getpid()) __cxa_thread_atexit_impl(on_exit_begun, NULL, &__dso_handle);
    imports_add("exit", FRAMED(on_exit_called), 0, 0);
    imports_add("_exit", FRAMED(on_immediate_exit), 0, HOOK_BY_DLSYM);
    imports_add("_Exit", FRAMED(on_immediate_exit), 0, HOOK_BY_DLSYM);
}
