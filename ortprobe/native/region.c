#include "region.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ledger/handle_table.h"
#include "ledger/intern.h"
#include "ledger/thread.h"
#include "ledger/watcher.h"
#include "library_watch.h"
#include "linker/modules.h"

/* Each search reads all of the program's variables. A region that leaves more handles than this is no set-up. */
enum { MOST_SEARCHES = 256 };

struct region {
    u32 pid, epoch;
    u64 misuses;
    int64_t references;
    FILE *question; /* a line for each fact; ortprobe/commands/watch/regions.py reads them */
    char *text;
    size_t length;
};

/* Whether the initialiser of a static made it. */
static bool is_made_once(const handle_record *h) { return key_of(key_of(h->site)->call)->traits & TRAIT_ONCE; }

/* How many references to counted handles, such as the environment, are live and were taken by no initialiser. */
static int64_t other_references(void) {
    int64_t count = 0;
    for (shard *s = ledger->handles; s < ledger->handles + SHARDS; s++) {
        spin_lock(&s->lock);
        FOR_EACH_RECORD(handle_record, h, s)
            count += h->state == HANDLE_LIVE && ~h->key >= KEY_REFERENCE && !is_made_once(h);
        spin_unlock(&s->lock);
    }
    return count;
}

static __attribute__((no_sanitize("address", "thread"))) bool module_holds(const module *m, word address) {
    for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++) {
        if (s->p_type != PT_LOAD || !(s->p_flags & PF_W)) continue;
        word start = m->base + s->p_vaddr;
        for (word at = (start + 7) & ~(word)7; at + sizeof(word) <= start + s->p_memsz; at += sizeof(word))
            if (*(const word *)at == address) return true;
    }
    return false;
}

/* Whether a global variable of the program's holds this address, as after `if (!env) CreateEnv(..., &env)`. */
static bool is_in_a_global(word address) {
    bool held = false;
    libraries_lock();
    FOR_EACH_MODULE(m) {
        bool is_programs = m->flags & MODULE_PROGRAM || !(m->is_tracer || m->flags & (MODULE_SYSTEM | MODULE_RUNTIME));
        held = held || (is_programs && module_holds(m, address));
    }
    libraries_unlock();
    return held;
}

static u64 count_misuses(FILE *question) {
    u64 total = 0;
    for (u32 id = OBSERVE(ledger->last_counted); id; id = site_at(id)->previous) {
        if (key_of(id)->kind == SITE_HANDLE) continue;
        u32 ticks = LOAD(site_at(id)->ticks);
        if (question) fprintf(question, "misused %u %u\n", id, ticks);
        total += ticks;
    }
    return total;
}

region *region_begin(void) {
    if (!recording()) return NULL;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    INSIDE_TRACER;
    region *r = calloc(1, sizeof *r);
    if (!r || !(r->question = open_memstream(&r->text, &r->length))) return free(r), NULL;
    r->pid = ledger->pid;
    r->epoch = ADD(ledger->epoch, 1);
    r->references = other_references();
    fprintf(r->question, "epoch %u 0\n", r->epoch);
    r->misuses = count_misuses(r->question);
    return r;
}

/* The handles that were made in the region and are still held, unless an initialiser made them. NULL for no memory. */
static handle_record *left_behind(const region *r, size_t *count) {
    char *records = NULL;
    size_t room = 0;
    for (bool complete = false; !complete;) {
        free(records);
        if (!(records = malloc((room = 2 * room + 64) * HANDLE))) return NULL;
        *count = 0;
        for (shard *s = ledger->handles; s < ledger->handles + SHARDS; s++) {
            spin_lock(&s->lock);
            FOR_EACH_RECORD(handle_record, h, s) {
                if (!handle_is_held(h) || h->epoch < r->epoch || is_made_once(h)) continue;
                if (*count < room) memcpy(records + *count * HANDLE, h, HANDLE);
                ++*count;
            }
            spin_unlock(&s->lock);
        }
        complete = *count <= room;
        room = *count;
    }
    return (handle_record *)records;
}

/* Adds the handles to the question, and returns whether any is a leak. References to a counted handle are
 * interchangeable, so only their number says whether the region has left one. */
static bool describe(const region *r, const handle_record *left, size_t count) {
    int64_t references = other_references() - r->references;
    bool leaks = false;
    for (const handle_record *h = left; h < left + count; h++) {
        if (~h->key >= KEY_REFERENCE) continue;
        bool is_static = count <= MOST_SEARCHES && ~h->key < KEY_VENDOR && is_in_a_global(~h->key);
        if (h->state == HANDLE_SHARED) references -= is_static;
        else fprintf(r->question, "%s %" PRIu64 " %u\n", is_static ? "static" : "left", h->key, h->site);
        leaks |= h->state != HANDLE_SHARED && !is_static;
    }
    for (const handle_record *h = left; h < left + count; h++) {
        if (~h->key < KEY_REFERENCE || references-- <= 0) continue;
        fprintf(r->question, "left %" PRIu64 " %u\n", h->key, h->site);
        leaks = true;
    }
    return leaks;
}

/* The watcher's answer, which is the caller's to free; or NULL. */
static char *ask(const char *question) {
    /* The ledger has room for one question and one answer. */
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    ledger->question = intern_text(question);
    self.busy--; /* the tracer makes no request on its own account */
    bool answered = ledger->question && watcher_ask(REQUEST_REGION);
    self.busy++;
    char *answer = answered ? strndup(ledger->answer, sizeof ledger->answer) : NULL;
    pthread_mutex_unlock(&mutex);
    return answer;
}

static int unchecked(const char *why, char **message) {
    *message = strdup(why);
    return REGION_UNCHECKED;
}

static int check(region *r, char **message) {
    size_t count;
    handle_record *left = left_behind(r, &count);
    if (!left) return unchecked("there was no memory to check the region with", message);
    bool suspect = describe(r, left, count) || count_misuses(NULL) != r->misuses;
    free(left);
    if (!suspect && storage_is_full()) return unchecked("the ledger is full; raise ORTPROBE_LEDGER_MB", message);
    if (!suspect) return REGION_CLEAN;
    /* The answer is a digit for the outcome, and then the message. */
    char *answer = fflush(r->question) ? NULL : ask(r->text);
    int outcome = answer ? answer[0] - '0' : -1;
    if (outcome == REGION_FAILED) *message = strdup(answer + 1);
    free(answer);
    if (outcome == REGION_CLEAN || outcome == REGION_FAILED) return outcome;
    *message = strdup("a handle was left or misused, but ortprobe did not say which; see its report");
    return REGION_FAILED;
}

int region_end(region *r, char **message) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    bool usable = recording() && r->pid == ledger->pid;
    INSIDE_TRACER;
    *message = NULL;
    int outcome =
        usable ? check(r, message) : unchecked("the region was not recorded to its end in one process", message);
    fclose(r->question);
    free(r->text);
    free(r);
    return outcome;
}
