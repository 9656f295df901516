/* .NET's code keeps frame pointers, which tell one stack from another. For names, the runtime is given an assembly
 * that returns Environment.StackTrace: see scripts/generate_assembly.py. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "linker/elf_image.h"
#include "linker/got_patch.h"
#include "managed/managed.h"
#include "ort/rules.h"

extern const u8 dotnet_assembly[];
extern const size_t dotnet_assembly_size;

/* The trace leaves some frames out, so more are compared than are kept. It starts with three of its own. */
enum { COMPARED_FRAMES = 2 * MANAGED_FRAMES, OWN_FRAMES = 3 };
/* Of hostfxr_delegate_type. The second came with .NET 8. */
enum { GET_FUNCTION_POINTER = 6, LOAD_ASSEMBLY_BYTES = 8 };

/* A program that is published as one self-contained file does not export this. */
static int (*get_runtime_delegate)(void *context, int type, void *delegate);
/* Leaves `text` alone if it fails, as where the program was trimmed. */
static int (*write_trace)(char **text, int unused);
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void load_assembly(void) {
    int (*load)(const u8 *bytes, size_t size, void *symbols, size_t symbols_size, void *context, void *reserved);
    int (*find)(const char *type, const char *method, const char *delegate, void *context, void *reserved, void *found);
    if (get_runtime_delegate && !get_runtime_delegate(NULL, LOAD_ASSEMBLY_BYTES, &load) &&
        !get_runtime_delegate(NULL, GET_FUNCTION_POINTER, &find) &&
        !load(dotnet_assembly, dotnet_assembly_size, NULL, 0, NULL, NULL))
        find("Stacks, ortprobe", "Write", NULL, NULL, NULL, &write_trace);
}

static word stack_end(void) {
    static __thread word end __attribute__((tls_model("initial-exec")));
    if (end) return end;
    INSIDE_TRACER;
    pthread_attr_t attributes;
    void *start;
    size_t size;
    if (pthread_getattr_np(pthread_self(), &attributes)) return end = 1;
    pthread_attr_getstack(&attributes, &start, &size);
    pthread_attr_destroy(&attributes);
    return end = (word)start + size;
}

/* It reads only between `from` and the end of this thread's stack, wherever a frame pointer leads. */
static __attribute__((no_sanitize("address", "thread"))) u64 hash_stack(const caller *from, u64 hash) {
    word end = stack_end();
    for (int depth = 0; depth < COMPARED_FRAMES && !module_at(from->pc); depth++) {
        hash = mix(hash, from->pc);
        if (from->frame_pointer <= (word)from || from->frame_pointer > end - sizeof *from) break;
        from = (const caller *)from->frame_pointer;
    }
    return hash;
}

/* Whether the function only reads. .NET lets a program call such a one in a way that forbids calling back. */
static bool is_getter(u32 name) {
    const function_rule *rule = function_rules;
    while (rule < function_rules + FUNCTION_COUNT && intern_text(rule->name) != name) rule++;
    if (rule == function_rules + FUNCTION_COUNT) return false;
    for (const step *s = rule->steps; s < rule->steps + rule->total; s++) {
        bool uses = s->action == STEP_USE || (s->action == STEP_USE_SUBJECT && !s->other);
        if (!uses && s->action != STEP_BORROW) return false;
    }
    return true;
}

static char *skip_lines(char *text, int count) {
    for (char *end; count-- && (end = strchr(text, '\n'));) text = end + 1;
    return count < 0 ? text : text + strlen(text);
}

static bool is_on_finalizers_thread(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return !strcmp(name, ".NET Finalizer");
}

/* The text is in the form that ortprobe/ledger/places.py reads. */
static COLD managed_place name_stack(const call *c, UNUSED const void *stack) {
    char *trace = NULL, *text = NULL;
    if (!is_getter(c->function)) {
        pthread_once(&once, load_assembly);
        if (write_trace) write_trace(&trace, 0);
    }
    /* Besides finalizers, their thread runs only the handlers of ProcessExit. */
    bool by_finalizers_thread = is_on_finalizers_thread();
    bool exiting = by_finalizers_thread && trace && !strstr(trace, ".Finalize()");
    char *first = trace ? skip_lines(trace, OWN_FRAMES) : "";
    bool spelled = asprintf(&text, "c#\n%.*s", (int)(skip_lines(first, MANAGED_FRAMES) - first), first) >= 0;
    managed_place place = {spelled ? intern_text(text) : 0, by_finalizers_thread && !exiting, exiting};
    if (spelled) free(text);
    free(trace);
    return place;
}

static u32 find_place(const call *c) {
    return module_at(c->from->pc) ? 0 : managed_place_of(c, hash_stack(c->from, c->function), name_stack, NULL);
}

/* A host such as ASP.NET's answers a signal to stop by returning from Main, so the exit status says nothing of it. */
static void on_stop_signal(int number, siginfo_t *info, void *context, const binding *b) {
    if (LOAD(gate.open)) storage_mark(STATUS_ASKED_TO_STOP);
    ((void (*)(int, siginfo_t *, void *))b->original)(number, info, context);
}

static struct sigaction with_notice(struct sigaction action) {
    word handler = (word)action.sa_handler;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || is_stub(handler)) return action;
    binding *b = stub_shared(DIRECT(on_stop_signal), handler, 0);
    if (b) action.sa_handler = (sighandler_t)stub_address(b);
    return action;
}

static word on_sigaction(frame *f, const binding *b) {
    int number = (int)f->registers[0];
    if ((number != SIGTERM && number != SIGINT) || !f->registers[1] || !recording()) return pass_through(f, b);
    struct sigaction action = with_notice(*(const struct sigaction *)f->registers[1]);
    f->registers[1] = (word)&action;
    return call_original(f, b);
}

/* If another thread installs a handler in between, that one is put back. */
static void notice_signal(int number) {
    struct sigaction wanted, current, found;
    if (sigaction(number, NULL, &wanted)) return;
    for (current = wanted;; current = wanted, wanted = found) {
        wanted = with_notice(wanted);
        if (sigaction(number, &wanted, &found) || found.sa_handler == current.sa_handler) return;
    }
}

void dotnet_notice(const module *m) {
    word function = image_defines(m, "hostfxr_get_runtime_delegate");
    if (function) *(word *)&get_runtime_delegate = function;
    if (!image_defines(m, "coreclr_initialize") && !image_defines(m, "g_dacTable")) return;
    calls_ask_for_places(find_place);
    if (storage_is_for_attaching()) return;
    imports_add("sigaction", FRAMED(on_sigaction), 0, HOOK_NOT_IN_PYTHON);
    notice_signal(SIGTERM);
    notice_signal(SIGINT);
}
