/* In Ruby only finalizers release, and at exit they all run. So garbage is collected just before, as Python does.
 * What the last finalizers release after that, the program had kept. */
#include "hooks/exit_and_crash.h"
#include "linker/elf_image.h"
#include "managed/managed.h"

static void (*set_end_proc)(void (*)(word), word);
static word (*evaluate)(const char *code, int *failed);
static int (*has_global_lock)(void);
static u32 language;
/* Ruby's global lock guards it. */
static bool expects_end;

/* A finalizer holds on to objects, which become garbage once it has run. */
static void on_end(UNUSED word unused) {
    evaluate("GC.enable; 2.times { GC.start }", &(int){0});
    expects_end = false;
    process_begin_shutdown(REQUEST_SHUTDOWN);
}

static u32 find_place(const call *c) {
    const module *m = module_at(c->from->pc);
    if (!m || !(m->flags & MODULE_FFI || image_defines(m, "Init_ffi_c"))) return 0;
    if (c->releases || !has_global_lock() || expects_end) return language;
    /* Minitest and Sinatra do all their work in an `at_exit` block, which may come after on_end(). Atomic, because
     * other threads set other flags. */
    __atomic_fetch_and(&ledger->status, ~(u32)STATUS_EXITING, __ATOMIC_RELAXED);
    expects_end = true;
    set_end_proc(on_end, 0);
    return language;
}

#define FIND(pointer, name) (*(word *)&pointer = image_defines(m, name))

void ruby_notice(const module *m) {
    if (language || !FIND(set_end_proc, "rb_set_end_proc") || !FIND(evaluate, "rb_eval_string_protect") ||
        !FIND(has_global_lock, "ruby_thread_has_gvl_p"))
        return;
    language = intern_text("ruby\n");
    calls_ask_for_places(find_place);
}
