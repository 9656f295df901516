#include "hooks/exit_and_crash.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include "ledger/heap_table.h"
#include "ledger/os_table.h"
#include "linker/got_patch.h"

extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
extern void *__dso_handle;

static void on_exit_begun(UNUSED void *unused) {
    if (system_recording()) calls_note_exit();
}

static word on_exit_called(frame *f, const binding *b) {
    on_exit_begun(NULL);
    return pass_through(f, b);
}

static __attribute__((destructor)) void on_exit_handlers(void) {
    if (!system_recording()) return;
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
static void on_fault(int number) {
    signal(number, SIG_DFL);
    if (system_recording() && !__atomic_exchange_n(&ledger->crash_signal, (u32)number, __ATOMIC_RELAXED)) {
        ledger->crash_call = call_current().site;
        bool reached_fault = false;
        _Unwind_Backtrace(note_frame, &reached_fault);
    }
    raise(number);
}

void process_start(void) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
    struct sigaction ours = {.sa_handler = on_fault, .sa_flags = SA_ONSTACK}, theirs;
    for (size_t i = 0; i < LENGTH(faults); i++)
        if (sigaction(faults[i], NULL, &theirs) == 0 && theirs.sa_handler == SIG_DFL) sigaction(faults[i], &ours, NULL);
    /* exit() runs its thread's thread_local destructors before any other handler. */
    if (syscall(SYS_gettid) == getpid()) __cxa_thread_atexit_impl(on_exit_begun, NULL, &__dso_handle);
    imports_add("exit", FRAMED(on_exit_called), 0, 0);
}

static u64 private_resident_bytes(void) {
    char text[128] = "";
    unsigned long resident = 0, shared = 0;
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    if (read(fd, text, sizeof text - 1) > 0) sscanf(text, "%*u %lu %lu", &resident, &shared);
    close(fd);
    return (u64)(resident - shared) * (u64)getpagesize();
}

static u64 heap_in_use(void) {
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
#else
    struct mallinfo info = mallinfo();
    return (u64)(unsigned)info.uordblks + (unsigned)info.hblkhd;
#endif
}

u32 process_next_sample;

void process_sample_now(u32 calls) {
    STORE(process_next_sample, calls >> 31 ? UINT32_MAX : 2u << (31 - __builtin_clz(calls | 1)));
    process_sample *sample = &ledger->samples[31 - __builtin_clz(calls | 1)];
    /* The exchange settles which of two threads takes the sample. */
    if (__atomic_exchange_n(&sample->calls, calls, __ATOMIC_RELAXED)) return;
    INSIDE_TRACER;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    sample->heap = heap_in_use();
    sample->recorded = blocks_footprint();
    sample->resident = private_resident_bytes();
}
