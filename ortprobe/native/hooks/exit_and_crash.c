#include "hooks/exit_and_crash.h"

#include <link.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include "calls/nodes.h"
#include "hooks/os_resources.h"
#include "hooks/own_crash.h"
#include "ledger/keeper.h"
#include "ledger/watcher.h"

extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
extern void *__dso_handle;

void process_begin_shutdown(int request) {
    if (!system_recording() || LOAD(ledger->status) & STATUS_EXITING) return;
    watcher_ask(request);
    storage_mark(STATUS_EXITING);
}

static void on_exit_begun(UNUSED void *unused) { process_begin_shutdown(REQUEST_SHUTDOWN); }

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

/* glibc keeps this signal for itself, and so lets no program block it. Nothing needs it this late. */
enum { PARKING_SIGNAL = 33, SA_HAS_RESTORER = 0x04000000 };

static void send_parking_signals(int count) {
    while (count--) arch_system_call(SYS_kill, ledger->pid, PARKING_SIGNAL, 0, 0);
}

static void park(UNUSED int number) {
    /* Atomic, because all threads come here at once. */
    ADD(ledger->parked, 1);
    send_parking_signals(2);
    for (u32 never = 0;;) arch_system_call(SYS_futex, (word)&never, FUTEX_WAIT_PRIVATE, 0, 0);
}

/* Stops the other threads for good, as the exit that comes next would. They must not run on among destroyed statics
 * while the scan lasts. The signal goes to any thread that has not had it, and puts its registers on its stack. */
static void park_other_threads(void) {
    u64 all = ~(u64)0;
    arch_system_call(SYS_rt_sigprocmask, SIG_SETMASK, (word)&all, 0, sizeof all);
    if (__libc_single_threaded) return;
    word action[] = {(word)park, SA_ONSTACK | SA_HAS_RESTORER, (word)park, all}; /* the kernel's struct sigaction */
    if (!arch_system_call(SYS_rt_sigaction, PARKING_SIGNAL, (word)action, 0, sizeof all)) send_parking_signals(16);
}

static bool can_wait_for_scan(void) {
    return watcher_is_interested() && !(ledger->status & STATUS_SANITIZER) && !keeper_is_under_valgrind();
}

static void wait_for_scan_and_exit(word status) {
    park_other_threads();
    watcher_ask(REQUEST_EXIT);
    arch_system_call(SYS_exit_group, status, 0, 0, 0);
}

/* The JVM, and many a handler, ends with the status that a shell gives to a death by that signal. */
static void note_status(int status) {
    int number = (status & 0xff) - 128;
    if (number == SIGTERM || number == SIGINT || number == SIGHUP) storage_mark(STATUS_ASKED_TO_STOP);
}

static word on_immediate_exit(frame *f, const binding *b) {
    if (!system_recording()) return pass_through(f, b);
    note_status((int)f->registers[0]);
    note_last_thread();
    if (can_wait_for_scan()) wait_for_scan_and_exit(f->registers[0]);
    return call_original(f, b);
}

static __attribute__((destructor)) void on_exit_handlers(void) {
    if (!system_recording()) return;
    note_last_thread();
    descriptors_verify();
    storage_mark(STATUS_EXITING | STATUS_FINISHED);
}

/* All that exit() would still do is to flush the streams, which a parked thread could have locked. */
static void after_exit_handlers(int status, UNUSED void *unused) {
    if (system_recording()) note_status(status);
    if (!can_wait_for_scan()) return;
    fcloseall();
    note_last_thread();
    wait_for_scan_and_exit((word)status);
}

/* Whether the executable, which is listed first, has run code before any library's constructor. A static sanitizer has. */
static int find_preinit_code(struct dl_phdr_info *program, UNUSED size_t size, void *found) {
    for (const Elf64_Phdr *s = program->dlpi_phdr; s < program->dlpi_phdr + program->dlpi_phnum; s++) {
        if (s->p_type != PT_DYNAMIC) continue;
        for (const Elf64_Dyn *entry = (const Elf64_Dyn *)(program->dlpi_addr + s->p_vaddr); entry->d_tag; entry++)
            *(bool *)found |= entry->d_tag == DT_PREINIT_ARRAYSZ && entry->d_un.d_val;
    }
    return 1;
}

/* Such code may have registered exit handlers, which ending the process here would skip. The keeper serves then. */
void process_wait_at_exit(void) {
    bool has_preinit_code = false;
    dl_iterate_phdr(find_preinit_code, &has_preinit_code);
    if (!has_preinit_code) on_exit(after_exit_handlers, NULL);
}

/* The call may fail, so the other threads go on. The watcher takes them for those of a running process. */
static word on_exec(frame *f, const binding *b) {
    if (can_wait_for_scan() && watcher_ask(REQUEST_EXEC)) keeper_forget();
    watcher_ring();
    return pass_through(f, b);
}

static word on_spawn(frame *f, const binding *b) {
    watcher_ring();
    return pass_through(f, b);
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
    static const char *const execs[] = {"execve", "execv",  "execvp",  "execvpe", "execl",
                                        "execlp", "execle", "fexecve", "execveat"};
    static const char *const spawns[] = {"posix_spawn", "posix_spawnp", "system", "popen"};
    for (size_t i = 0; i < LENGTH(execs); i++) imports_add(execs[i], FRAMED(on_exec), 0, 0);
    for (size_t i = 0; i < LENGTH(spawns); i++) imports_add(spawns[i], FRAMED(on_spawn), 0, 0);
    watcher_start();
}
