#include "hooks/time_out.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include "calls/call_context.h"
#include "calls/nodes.h"
#include "linker/modules.h"

static int python_signal;
/* Guards descriptor 0 and the list of stopped threads. */
static bool taken;

typedef struct {
    stopped_thread record;
    bool past_handler;
} walk;

static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *state) {
    walk *w = state;
    int interrupted;
    word pc = _Unwind_GetIPInfo(context, &interrupted);
    if (!(w->past_handler |= interrupted)) return _URC_NO_REASON;
    const module *m = module_at(pc);
    /* Python gives its own frames, and the call's site has those beyond the call. */
    if (module_flags_at(pc) & (MODULE_INTERPRETER | MODULE_FFI) ||
        (self.call && _Unwind_GetCFA(context) > (word)self.call))
        return _URC_END_OF_STACK;
    if (m && !m->is_tracer) w->record.frames[w->record.depth++] = site_frame(pc + (word)interrupted);
    return w->record.depth < MAX_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static void write_python_stack(u32 thread) {
    static char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/python-stack-%u", storage_folder(), thread);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return;
    if (dup2(fd, 0) == 0) raise(python_signal);
    if (fd) close(fd);
}

static void on_stop(UNUSED int number) {
    /* Inside the tracer it may hold the log's lock. The signal will come again. */
    if (self.busy) return;
    INSIDE_TRACER;
    walk w = {.record.thread = (u32)syscall(SYS_gettid)};
    _Unwind_Backtrace(note_frame, &w);
    w.record.call = self.call ? call_site(self.call) : 0;
    w.record.node = nodes_record_current();
    while (__atomic_exchange_n(&taken, true, __ATOMIC_ACQUIRE)) poll(NULL, 0, 1);
    w.record.previous = ledger->last_stopped;
    u32 id = intern_append(ENTRY_STOPPED, &w.record, sizeof w.record);
    if (id) PUBLISH(ledger->last_stopped, id);
    write_python_stack(w.record.thread);
    PUBLISH(taken, false);

    sigset_t all;
    sigfillset(&all);
    for (;;) sigsuspend(&all);
}

void time_out_listen(int stop, int show_python) {
    python_signal = show_python;
    /* What faulthandler puts back when the interpreter ends. */
    signal(show_python, SIG_IGN);
    struct sigaction action = {.sa_handler = on_stop, .sa_flags = SA_RESTART};
    sigfillset(&action.sa_mask);
    sigdelset(&action.sa_mask, show_python);
    sigaction(stop, &action, NULL);
}
