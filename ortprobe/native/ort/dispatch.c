#include "ort/dispatch.h"

#include <errno.h>
#include <stdlib.h>

#include "ledger/moments.h"
#include "linker/got_patch.h"
#include "managed/managed.h"
#include "ort/allocator_struct.h"
#include "ort/allocators.h"
#include "ort/callbacks.h"
#include "ort/handles.h"
#include "ort/originals.h"
#include "ort/refcounts.h"
#include "ort/release_order.h"
#include "ort/runs.h"

/* One call's working state. */
typedef struct {
    call call;
    frame *frame;
    int runtime;
    word result;
    word made; /* the latest handle that it has made */
    session_work work;
    allocator_kind allocator;
    u32 may_be_needed; /* a bit for each argument */
    word *remembered;  /* an array's elements on entry, inverted */
    word few[16];
    async_run *async;
    current_run current;
} visit;

static u32 names[FUNCTION_COUNT];
_Static_assert((int)FUNCTION_COUNT <= (int)MAX_FUNCTIONS, "the ledger has a flag for each function");

word api_data(int function, int runtime) { return (word)function << 8 | (word)runtime; }

INLINE word arg(const visit *v, u8 index) { return index == NO_ARGUMENT ? v->result : *argument(v->frame, index); }

INLINE word behind(const visit *v, u8 index) { return arg(v, index) ? *(word *)arg(v, index) : 0; }

static size_t count(const visit *v, const step *s) {
    word value = arg(v, s->other);
    if (!arg(v, s->argument)) return 0;
    if (s->count_form & COUNT_IS_BEHIND && value) value = s->count_form & COUNT_IS_INT ? *(u32 *)value : *(word *)value;
    return !(s->count_form & COUNT_IS_INT) ? value : (int)value > 0 ? (u32)value : 0;
}

INLINE void own(visit *v, u8 type, word address, u64 size) {
    if (!address || (type == TYPE_ALLOCATOR_BLOCK && !allocators_will_see_end(v->allocator, address))) return;
    handles_create(call_creation(&v->call), type, address, size, v->call.made_inside);
    v->made = address;
    for (call *outer = v->call.outer; outer; outer = outer->outer) outer->made_inside = true;
}

static void remember(visit *v, const word *elements, size_t n) {
    INSIDE_TRACER;
    v->remembered = n <= LENGTH(v->few) ? v->few : malloc(n * sizeof(word));
    if (!v->remembered) storage_give_up(ENOMEM);
    for (size_t i = 0; v->remembered && i < n; i++) v->remembered[i] = ~elements[i];
}

static void change_traits(word address, u16 set, u16 clear, u64 size) {
    handle_record *found = handles_lock(address);
    if (found && found->state == HANDLE_LIVE) {
        found->traits = (found->traits | set) & ~clear;
        found->size = size;
    }
    handles_unlock(address, true);
}

static word deferred_block(word options) {
    handle_record *found = handles_lock(options);
    word where = found && found->state == HANDLE_LIVE && found->traits & TRAIT_DEFERRED ? found->size : 0;
    handles_unlock(options, false);
    return where ? *(word *)where : 0;
}

/* Returns the argument's bit for `may_be_needed`. */
INLINE u32 use(call *c, const step *s, word value) {
    checked_handle room;
    const checked_handle *known = handles_use(c, s->type, value, &room);
    if (!known) return 0;
    if (s->action == STEP_USE_SUBJECT) {
        c->subject = known->origin;
        c->traits |= (known->traits & (TRAIT_PROFILING | TRAIT_PROFILED | TRAIT_NO_MEM_PATTERN)) |
                     (s->other ? TRAIT_MUTATES : 0);
    }
    return (u32)known->may_be_needed << s->argument;
}

/* Returns false if the call must not go on. */
INLINE bool before(visit *v, const step *s) {
    call *c = &v->call;
    word value = arg(v, s->argument);
    const word *elements = (const word *)value;
    checked_handle room;
    if (!value) return true;
    switch (s->action) {
    case STEP_USE:
    case STEP_USE_SUBJECT: v->may_be_needed |= use(c, s, value); break;
    case STEP_USE_ARRAY:
        for (size_t i = 0, n = count(v, s); i < n; i++)
            if (elements[i]) handles_use(c, s->type, elements[i], &room);
        break;
    case STEP_RELEASE:
        return handles_release(c, s->type, value, s->type != TYPE_ALLOCATOR_BLOCK || allocators_is_runtimes(arg(v, 0)));
    case STEP_HOOK_ALLOCATOR: v->allocator = allocators_hook(value); break;
    case STEP_HOOK_OPERATOR: callbacks_hook_operator(value); break;
    case STEP_REMEMBER_ARRAY: remember(v, elements, count(v, s)); break;
    case STEP_CHECK_OPTIONS: order_check_options(c, value); break;
    case STEP_DEFER_OUTPUTS:
        v->async = callbacks_wrap_run(c, elements, count(v, s), argument(v->frame, s->argument + 1),
                                      argument(v->frame, s->argument + 2));
        break;
    case STEP_RUN: sessions_begin_run(&v->work, c, value); break;
    }
    return true;
}

/* Run's third to fifth arguments are the inputs' names, the inputs, and their number. */
static void describe_inputs(run_inputs *inputs, void *context) {
    const visit *v = context;
    originals_describe(v->runtime, inputs, (const char *const *)arg(v, 2), (const word *)arg(v, 3), arg(v, 4));
}

static void describe_nothing(UNUSED run_inputs *inputs, UNUSED void *context) {}

/* Before the run, ORT has yet to check its arguments. */
static bool has_sound_inputs(const visit *v) {
    const word *names = (const word *)arg(v, 2), *values = (const word *)arg(v, 3);
    bool sound = names && values;
    for (size_t i = 0; sound && i < arg(v, 4); i++) {
        const handle_record *found = handles_lock(values[i]);
        sound = names[i] && !(found && (found->state == HANDLE_RELEASED || found->type != TYPE_VALUE));
        handles_unlock(values[i], false);
    }
    return sound;
}

static void begin_run(visit *v, const function_rule *rule) {
    for (const step *s = rule->steps + rule->always; runs_are_wanted() && s < rule->steps + rule->total; s++)
        if (s->action == STEP_RAN)
            runs_begin(&v->current, &v->call, arg(v, 0),
                       s->other && has_sound_inputs(v) ? describe_inputs : describe_nothing, v);
}

INLINE void after(visit *v, const step *s) {
    call *c = &v->call;
    word value = arg(v, s->argument);
    const word *elements = (const word *)value;
    if (!value) return;
    switch (s->action) {
    case STEP_GIVE_NULLED:
        for (size_t i = 0, n = v->remembered ? count(v, s) : 0; i < n; i++)
            if (~v->remembered[i] && !elements[i]) handles_give(c, ~v->remembered[i]);
        break;
    case STEP_UNMODELLED:
        if (s->argument == NO_ARGUMENT || !v->result) calls_note_unmodelled(c->function);
        break;
    case STEP_BORROW_RESULT: handles_borrow(c, s->type, value, false); break;
    case STEP_OWN: own(v, s->type, *elements, 0); break;
    case STEP_OWN_BLOCK: own(v, s->type, *elements, arg(v, s->other)); break;
    case STEP_OWN_ELEMENTS:
        for (size_t i = 0, n = *elements ? count(v, s) : 0; i < n; i++) own(v, s->type, ((word *)*elements)[i], 0);
        break;
    case STEP_OWN_FILLED:
        for (size_t i = 0, n = v->remembered ? count(v, s) : 0; i < n; i++)
            if (!~v->remembered[i]) own(v, s->type, elements[i], 0);
        break;
    case STEP_OWN_DEFERRED: own(v, TYPE_ALLOCATOR_BLOCK, deferred_block(value), 0); break;
    case STEP_COUNT:
        if (*elements) references_add(c, s->type, *elements);
        break;
    case STEP_BORROW:
        if (*elements) handles_borrow(c, s->type, *elements, s->other);
        break;
    case STEP_BORROW_ARRAY:
        for (size_t i = 0, n = count(v, s); i < n; i++)
            if (elements[i]) handles_borrow(c, s->type, elements[i], false);
        break;
    case STEP_GIVE: handles_give(c, value); break;
    case STEP_GIVE_ARRAY:
        for (size_t i = 0, n = count(v, s); i < n; i++) handles_give(c, elements[i]);
        break;
    case STEP_LINK:
    case STEP_LINK_OUT:
        if (v->may_be_needed & 1u << s->argument)
            order_link(s->action == STEP_LINK ? arg(v, s->other) : behind(v, s->other), value);
        break;
    case STEP_INHERIT: order_inherit(behind(v, s->other), value); break;
    case STEP_SET_TRAIT: change_traits(value, s->other, 0, 0); break;
    case STEP_CLEAR_TRAIT: change_traits(value, 0, s->other, 0); break;
    case STEP_DEFER_BLOCK: change_traits(arg(v, 0), TRAIT_DEFERRED, 0, value); break;
    case STEP_RAN: sessions_note_run(c, &v->work, s->other ? describe_inputs : describe_nothing, v); break;
    case STEP_MADE_SESSION:
        runs_note_model(v->made, s->other ? (const char *)arg(v, s->other) : NULL);
        /* A model in memory is the second argument, and its length the third. */
        if (s->other) sessions_note_model(c, v->made, (const char *)arg(v, s->other), NULL, 0);
        else sessions_note_model(c, v->made, NULL, (const void *)arg(v, 1), arg(v, 2));
        sessions_end_load(&v->work, v->made);
        moments_note_ready();
        break;
    case STEP_HOOK_NEW_ALLOCATOR:
        if (*elements) allocators_hook(*elements);
        break;
    }
}

INLINE void finish(visit *v) {
    if (UNLIKELY(v->remembered && v->remembered != v->few)) free(v->remembered);
    sessions_end(&v->work);
    runs_end(&v->current);
    call_leave(&v->call);
}

static COLD void note_first_use(runtime_entry *runtime) {
    storage_mark(STATUS_USED);
    STORE(runtime->used, 1);
    managed_keep_code();
}

/* Returns the runtime's module. */
INLINE u32 note_use(const binding *b) {
    runtime_entry *runtime = &ledger->runtimes[b->data & 0xff];
    if (UNLIKELY(!LOAD(runtime->used))) note_first_use(runtime);
    if (UNLIKELY(!LOAD(ledger->called[b->data >> 8]))) STORE(ledger->called[b->data >> 8], 1);
    return runtime->module;
}

static bool makes_session(const function_rule *rule) {
    for (const step *s = rule->steps; s < rule->steps + rule->total; s++)
        if (s->action == STEP_MADE_SESSION) return true;
    return false;
}

word api_dispatch(frame *f, const binding *b) {
    if (!recording()) return pass_through(f, b);
    const function_rule *rule = &function_rules[b->data >> 8];
    ADDRESS_ONCE(rule);
    ON_LEAVING(finish) visit v;
    v.call = (call){.from = &f->from, .function = names[b->data >> 8], .runtime = note_use(b)};
    v.call.shares = rule->shares;
    v.call.releases = rule->releases;
    v.frame = f;
    v.runtime = b->data & 0xff;
    v.result = v.made = v.may_be_needed = 0;
    v.work.has_begun = false;
    v.allocator = ALLOCATOR_FOLLOWED;
    v.remembered = NULL;
    v.async = NULL;
    v.current.record = NULL;
    call_enter(&v.call, false);

    const step *s = rule->steps;
    for (; s < rule->steps + rule->before; s++)
        if (!before(&v, s)) return 0;
    if (rule->shares) call_share(&v.call);
    if (rule->shares) begin_run(&v, rule);
    if (rule->shares && makes_session(rule)) sessions_begin_load(&v.work);
    v.result = rule->argument_count <= 6 ? call_original(f, b) : arch_forward(f, b->original);
    if (UNLIKELY(!LOAD(gate.open))) return v.result;

    bool failed = rule->returns_status && v.result;
    for (const step *end = rule->steps + (failed ? rule->always : rule->total); s < end; s++) after(&v, s);
    if (UNLIKELY(failed)) {
        runs_note_failure(&v.current);
        own(&v, TYPE_STATUS, v.result, 0);
        if (v.async) callbacks_cancel_run(v.async);
    }
    return v.result;
}

bool api_is_plain(const function_rule *rule) {
    for (const step *s = rule->steps; s < rule->steps + rule->total; s++) {
        bool uses = s->action == STEP_USE || s->action == STEP_USE_SUBJECT;
        if (s->argument == NO_ARGUMENT || !(uses || s->action == STEP_OWN || s->action == STEP_LINK_OUT)) return false;
    }
    return rule->argument_count <= 6 && rule->returns_status && !rule->shares;
}

static __attribute__((noinline)) void own_in_any_call(call *c, u8 type, word address) {
    handles_create(call_creation(c), type, address, 0, c->made_inside);
    for (call *outer = c->outer; outer; outer = outer->outer) outer->made_inside = true;
}

word api_plain(frame *f, const binding *b) {
    if (UNLIKELY(!recording())) return pass_through(f, b);
    const function_rule *rule = &function_rules[b->data >> 8];
    ON_LEAVING(call_leave) call c = {.from = &f->from, .function = names[b->data >> 8], .runtime = note_use(b)};
    call_enter(&c, false);
    const step *s = rule->steps, *first_after = s + rule->before, *end = s + rule->total;
    u32 may_be_needed = 0;
    for (; s < first_after; s++)
        if (LIKELY(f->registers[s->argument])) may_be_needed |= use(&c, s, f->registers[s->argument]);
    word status = call_original(f, b);
    if (UNLIKELY(!LOAD(gate.open))) return status;
    if (UNLIKELY(status)) return own_in_any_call(&c, TYPE_STATUS, status), status;
    for (; s < end; s++) {
        word value = f->registers[s->argument];
        if (UNLIKELY(!value)) continue;
        if (s->action == STEP_LINK_OUT) {
            const word *dependent = (const word *)f->registers[s->other];
            if (UNLIKELY(may_be_needed >> s->argument & 1)) order_link(dependent ? *dependent : 0, value);
        } else if (LIKELY(*(word *)value)) {
            if (UNLIKELY(c.outer || c.made_inside)) own_in_any_call(&c, s->type, *(word *)value);
            else handles_create_object(call_creation(&c), s->type, *(word *)value);
        }
    }
    return 0;
}

word api_release(word address, UNUSED word second, UNUSED word third, const binding *b) {
    void (*original)(word) = (void (*)(word))b->original;
    if (UNLIKELY(!address || !recording())) return original(address), 0;
    u8 type = function_rules[b->data >> 8].steps->type;
    ON_LEAVING(call_leave)
    call c = {.from = CALLER(), .function = names[b->data >> 8], .runtime = note_use(b), .releases = true};
    call_enter(&c, false);
    if (!handles_release(&c, type, address, true)) return 0;
    /* Atomic, because a runtime may have several threads for finalizers. */
    if (UNLIKELY(self.collecting) && !c.outer && self.releasing) ADD(site_at(self.releasing)->finalized, 1);
    original(address);
    return 0;
}

word api_dispatch_unknown(frame *f, const binding *b) {
    if (recording()) calls_note_unmodelled((u32)b->data);
    return pass_through(f, b);
}

/* Exported beside the table. Each returns a status that the caller must release. */
static word on_exported(frame *f, const binding *b) {
    if (!recording()) return pass_through(f, b);
    ON_LEAVING(finish) visit v = {.call = {.from = &f->from, .function = (u32)b->data}};
    call_enter(&v.call, false);
    v.result = call_original(f, b);
    if (LOAD(gate.open)) own(&v, TYPE_STATUS, v.result, 0);
    return v.result;
}

void api_start(void) {
#define APPEND(provider) "OrtSessionOptionsAppendExecutionProvider_" provider
    static const char *const exported[] = {APPEND("CPU"),      APPEND("CUDA"), APPEND("Tensorrt"), APPEND("ROCM"),
                                           APPEND("MIGraphX"), APPEND("Dnnl"), APPEND("OpenVINO")};
    for (size_t i = 0; i < LENGTH(exported); i++)
        imports_add(exported[i], FRAMED(on_exported), intern_text(exported[i]), HOOK_BY_DLSYM);
    for (int i = 1; i < TYPE_COUNT; i++) intern_type(type_names[i][0], type_names[i][1]);
    for (int i = 0; i < FUNCTION_COUNT; i++) names[i] = intern_text(function_rules[i].name);
}
