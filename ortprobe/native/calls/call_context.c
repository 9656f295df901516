#include "calls/call_context.h"

#include <signal.h>

#include "calls/nodes.h"
#include "ledger/keeper.h"
#include "linker/modules.h"

python_stack_finder find_python_stack;
void (*note_ffi_call)(void);
bool watching;

void (*calls_update_libraries)(void);
/* A creation in one word, so that a site never comes with another call's tick. */
static u64 shared_call;

void calls_start(bool is_watching) {
    watching = is_watching;
    sampler_start(watching);
    ledger->any_release = site_for(&(site_key){.kind = SITE_CALL, .traits = TRAIT_MUTATES}, NULL);
    ledger->any_call = site_for(&(site_key){.kind = SITE_CALL}, NULL);
}

/* Sites share a bit only once the log has outgrown the bitmap, and then a count may be short. */
static void count_ticker(u32 id) {
    size_t bit = (size_t)id * LOG_UNIT / (sizeof(site) + sizeof(site_key));
    u64 *ticked = &self.scratch->ticked[bit / 64 % LENGTH(self.scratch->ticked)], mask = (u64)1 << bit % 64;
    if (*ticked & mask) return;
    *ticked |= mask;
    ADD(site_at(id)->tickers, 1);
}

u32 calls_flush_count(u32 id, u32 batch) {
    u32 now = ADD(site_at(id)->ticks, 1);
    if (self.scratch) count_ticker(id);
    if (now < EXACT_TICKS || !self.slot) return now;
    pending_ticks *pending = &self.slot->pending[batch];
    u32 unflushed = pending->ticks;
    pending->ticks = 0;
    if (unflushed) ADD(site_at(pending->site)->ticks, unflushed);
    pending->site = id;
    if (now / EXACT_TICKS > self.slot->batch && self.slot->batch < LARGEST_BATCH) self.slot->batch++;
    return now;
}

static COLD void ask_python(call *c, python_stack_finder finder) {
    u32 place = finder();
    /* Python ran its Ctrl-C handler inside the callback, where the exception would be lost. */
    if (place == PLACE_INTERRUPTED) raise(SIGINT);
    c->place = place & (PLACE_INTERRUPTED - 1);
    if (place & PLACE_HELPER) c->traits |= TRAIT_HELPER;
}

static u32 (*find_other_place)(const call *);
static u32 no_python(void) { return 0; }

void calls_ask_for_places(u32 (*finder)(const call *)) {
    STORE(find_other_place, finder);
    /* Sends every call through calls_prepare(), without another test in call_enter(). */
    if (!LOAD(find_python_stack)) STORE(find_python_stack, no_python);
}

void calls_prepare(call *c, bool from_python) {
    python_stack_finder finder = LOAD(find_python_stack);
    bool by_ffi = finder && !from_python && module_flags_at(c->from->pc) & MODULE_FFI;
    if (finder && (from_python || by_ffi)) ask_python(c, finder);
    if (by_ffi && LOAD(note_ffi_call)) note_ffi_call();
    if (!c->place && LOAD(find_other_place)) c->place = find_other_place(c);
    if (!self.enrolled || self.loaded) keeper_start();
    if (!self.enrolled) thread_enrol();
    if (self.in_statics) c->traits |= TRAIT_ONCE;
    if (self.loaded) calls_update_libraries();
    if (valgrind_listens && !self.call) valgrind_enter(c->function);
}

creation calls_outside(void) {
    u64 shared = self.pooled ? OBSERVE(shared_call) : 0;
    return shared ? (creation){(u32)(shared >> 32), (u32)shared} : (creation){0, thread_tick()};
}

/* Each place that calls the API gets its own copy of ORT's stacks, some 250 kB for a session. A test suite has
 * thousands of such places. Only work that repeats can leak repeatedly, so beyond the log's first megabytes each
 * further one doubles the number of calls that a place needs before the stacks inside ORT are kept for it. */
static bool is_worth_a_stack(const site_key *key, const caller *from) {
    enum { FREE_MEGABYTES = 8, MOST_DOUBLINGS = 12 };
    int doublings = (int)(LOAD(ledger->log_used) / ((1 << 20) / LOG_UNIT)) - FREE_MEGABYTES;
    if (doublings <= 0 || !key->call || (key->kind != SITE_HEAP && key->kind != SITE_ARENA)) return true;
    u32 calls = LOAD(site_at(site_at(key->call)->clock)->ticks);
    return calls > 1u << (doublings < MOST_DOUBLINGS ? doublings : MOST_DOUBLINGS) ||
           !(module_flags_at(from->pc) & (MODULE_RUNTIME | MODULE_SYSTEM));
}

u32 calls_learn_site(u8 kind, u32 function, u16 traits, u32 in_call, const caller *from, u64 tag) {
    site_key key = {.kind = kind, .traits = traits, .function = function, .call = in_call};
    if (kind == SITE_HEAP && !self.call) key.subject = self.started_by;
    if (!is_worth_a_stack(&key, from)) return nodes_note(site_for(&key, NULL));
    if (!self.node || !tag || !self.scratch) return nodes_note(site_learn(&key, from, tag));
    /* While a site may yet meet another node, it is cached under a second tag, so that each use comes here. */
    const known_stack *known = site_recall(~tag, from);
    u32 id = nodes_note(known ? known->site : site_learn(&key, from, ~tag));
    return nodes_are_settled(id) ? site_learn(&key, from, tag) : id;
}

static void note_new(UNUSED u32 id, void *is_new) { *(bool *)is_new = true; }

static bool is_new_stack(u32 id, word stack) {
    word key[] = {id, (word)&self, stack};
    bool is_new = false;
    intern_entry(ENTRY_STACK, 0, key, sizeof key, note_new, &is_new);
    return is_new;
}

/* A thread that makes the same call on another stack has switched to a fiber, and its earlier work may be suspended. */
static COLD u32 learn_call(const site_key *key, const caller *from, u64 tag) {
    enum { SMALLEST_STACK = 16 << 10 };
    u32 id = site_learn(key, from, tag);
    INSIDE_TRACER;
    /* Stack 0 stands for the thread's first. Atomic, because all threads count in the same place. */
    if (id && watching && !key->call && LOAD(site_at(id)->fibers) < INT16_MAX &&
        is_new_stack(id, (word)from / SMALLEST_STACK) && !is_new_stack(id, 0))
        ADD(site_at(id)->fibers, 1);
    return id;
}

INLINE u32 find_site(call *c, creation outer) {
    u64 more = mix((u64)c->subject << 32 | c->place, (u64)c->runtime << 40 | (u64)c->traits << 24);
    u64 tag = site_tag(c->from, outer.site, c->function, more);
    const known_stack *known = site_recall(tag, c->from);
    if (LIKELY(known)) return c->site = known->site;
    site_key key = {.kind = SITE_CALL,
                    .traits = c->traits,
                    .function = c->function,
                    .runtime = c->runtime,
                    .call = outer.site,
                    .subject = c->subject,
                    .place = c->place};
    return c->site = learn_call(&key, c->from, tag);
}

u32 call_make_site(call *c) {
    creation outer = {0};
    if (LIKELY(!c->outer && !self.pooled)) return find_site(c, outer);
    if (c->outer) outer = call_creation(c->outer);
    else if (!c->shares) outer = calls_outside();
    c->tick = outer.tick;
    c->dated = outer.site;
    /* A call's site may first be needed from inside a node that began later. */
    return !self.node || (word)c < (word)self.node ? nodes_note(find_site(c, outer)) : find_site(c, outer);
}

void call_date(call *c) {
    if (call_site(c) && !c->dated) {
        calls_tick(c->site);
        c->tick = thread_tick();
    }
    c->dated = true;
    if (!c->outer && self.slot) self.slot->making = c->tick;
}

void call_share(call *c) {
    creation now = call_creation(c);
    if (!c->outer) PUBLISH(shared_call, (u64)now.site << 32 | now.tick);
}

static COLD u32 learn_handle_site(u32 of_call, u8 type) {
    u16 traits = key_of(of_call)->traits & (TRAIT_ADDRESS | TRAIT_DEVICE | TRAIT_ARENA | TRAIT_REGION);
    u32 id = site_for(&(site_key){.kind = SITE_HANDLE, .traits = traits, .type = type, .call = of_call}, NULL);
    PUBLISH(site_at(of_call)->last_handle_site, id);
    return id;
}

INLINE_AT_LINK creation handles_creation(creation of_call, u8 type) {
    if (!of_call.site) return of_call;
    u32 id = OBSERVE(site_at(of_call.site)->last_handle_site);
    if (UNLIKELY(!id || key_of(id)->type != type)) id = learn_handle_site(of_call.site, type);
    return (creation){id, of_call.tick};
}

void calls_note_unmodelled(u32 function) {
    STORE(ledger->unmodelled, function);
    ADD(ledger->unmodelled_calls, 1);
}
