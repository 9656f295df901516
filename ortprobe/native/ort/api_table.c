#include "ort/api_table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "apply/apply.h"
#include "ledger/intern.h"
#include "linker/elf_image.h"
#include "ort/arena.h"
#include "ort/dispatch.h"
#include "ort/hidden_api.h"
#include "ort/kernels.h"
#include "ort/originals.h"

/* A newer table is followed this far past the known slots. */
enum { MOST_UNKNOWN_SLOTS = 256, NEARBY = 64 << 10 };

static bool is_code(word address) { return image_access(address) & PF_X; }

static size_t code_run(const word *table, size_t most) {
    size_t n = 0;
    while (n < most && image_access((word)&table[n]) && is_code(table[n])) n++;
    return n;
}

bool runtimes_recognise(module *m) {
    bool exported = image_defines(m, "OrtGetApiBase") || image_defines(m, "PyInit_onnxruntime_pybind11_state");
    /* A provider is built from ORT's sources, and may have a copy of the table that nothing calls. */
    if (!exported && (m->is_tracer || m->flags & (MODULE_SYSTEM | MODULE_OWNED) || !hidden_api_is_in(m))) return false;
    /* Where ORT is linked into something else, only what happens during a call is ORT's. */
    if (exported && !(m->flags & MODULE_PROGRAM)) m->flags = MODULE_OWNED;
    m->flags |= MODULE_RUNTIME;
    return true;
}

static bool patch(word *slot, route how, word data, bool with_settings) {
    if (is_stub(*slot)) return true;
    binding *behind = with_settings ? stub_new(FRAMED(apply_call), *slot, data, (word)slot) : NULL;
    binding *b = stub_new(how, behind ? stub_address(behind) : *slot, data, (word)slot);
    return b && image_write(slot, stub_address(b));
}

static bool patch_known(word *const tables[], const size_t lengths[], int runtime) {
    for (int i = 0; i < FUNCTION_COUNT; i++) {
        const function_rule *rule = &function_rules[i];
        word *table = tables[rule->table];
        bool only_releases = rule->argument_count == 1 && rule->total == 1 && rule->steps->action == STEP_RELEASE;
        route how = only_releases ? DIRECT(api_release) : FRAMED(api_is_plain(rule) ? api_plain : api_dispatch);
        if (table && rule->slot < lengths[rule->table] &&
            !patch(&table[rule->slot], how, api_data(i, runtime), apply_concerns(rule)))
            return false;
    }
    return true;
}

/* How many slots a table has beyond the `known` ones. Its length is stored nowhere, and another table often
 * follows; but a sub-table's functions lie close together, and other tables are hooked already. */
static size_t count_newer(const word *table, size_t known, const api_base *base) {
    word lowest = ~(word)0, highest = 0;
    for (size_t slot = 0; slot < known; slot++) {
        word function = originals_behind(table[slot]);
        if (function < lowest) lowest = function;
        if (function > highest) highest = function;
    }
    const word *at = table + known, *end = at + code_run(at, MOST_UNKNOWN_SLOTS);
    bool is_main = known >= SHORTEST_TABLE;
    while (at < end && (const void *)at != base && !is_stub(*at) &&
           (is_main || (*at + NEARBY > lowest && *at < highest + NEARBY)))
        at++;
    return (size_t)(at - table) - known;
}

static bool patch_unknown(word *table, size_t length, const char *table_name) {
    for (size_t slot = 0; slot < length; slot++) {
        if (is_stub(table[slot])) continue;
        char name[64];
        snprintf(name, sizeof name, "slot %zu of %s", slot, table_name);
        if (!patch(&table[slot], FRAMED(api_dispatch_unknown), intern_text(name), false)) return false;
    }
    return true;
}

/* Returns why not, or NULL. */
static const char *hook(const api_base *base, int minor, int runtime) {
    int version = minor < NEWEST_VERSION ? minor : NEWEST_VERSION;
    word *tables[TABLE_COUNT] = {base->get_api((u32)version)};
    size_t lengths[TABLE_COUNT] = {table_rules[0].length[version]};
    if (!tables[0]) return "it does not offer the API version that its version number promises";
    if (code_run(tables[0], lengths[0]) < lengths[0])
        return "its function table is shorter than its version promises, as in a pre-release build";
    for (int t = 1; t < TABLE_COUNT; t++) {
        lengths[t] = table_rules[t].length[version];
        if (lengths[t]) tables[t] = ((word * (*)(void)) unstubbed(tables[0][table_rules[t].getter]))();
        if (tables[t]) lengths[t] = code_run(tables[t], lengths[t]);
    }
    originals_set(runtime, tables[0], minor);
    bool ok = patch_known(tables, lengths, runtime);
    for (int t = 0; t < TABLE_COUNT && ok; t++) {
        bool length_is_certain = t == 0 ? minor <= NEWEST_VERSION : minor <= HEADER_VERSION;
        if (!tables[t]) continue;
        ok = patch_unknown(tables[t], lengths[t] + (length_is_certain ? 0 : count_newer(tables[t], lengths[t], base)),
                           table_rules[t].name);
    }

    return ok ? NULL : "its function table could not be written to";
}

static void attach_provider(const module *provider) {
    kernels_hook(provider);
    FOR_EACH_MODULE(m)
        if (m->flags & MODULE_RUNTIME) arena_hook_streams(m);
}

void runtimes_attach(module *m) {
    if (!(m->flags & MODULE_RUNTIME) && m->flags & MODULE_OWNED && image_defines(m, "GetProvider")) attach_provider(m);
    if (!(m->flags & MODULE_RUNTIME) || !m->id) return;
    int runtime = 0;
    while (runtime < MAX_RUNTIMES && ledger->runtimes[runtime].module && ledger->runtimes[runtime].module != m->id)
        runtime++;
    if (runtime == MAX_RUNTIMES) {
        storage_mark(STATUS_UNHOOKED);
        return;
    }
    word exported = image_defines(m, "OrtGetApiBase");
    const api_base *base = exported ? ((const api_base *(*)(void))exported)() : hidden_api_find(m);
    const char *version = base ? base->get_version() : NULL;
    runtime_entry *entry = &ledger->runtimes[runtime];
    entry->version = intern_text(version ? version : "unknown");
    entry->module = m->id;
    int minor = version && version[0] == '1' && version[1] == '.' ? atoi(version + 2) : 0;
    const char *refusal = !base
                              ? "it holds an ONNX Runtime whose function table was not found; link that one dynamically"
                          : minor < 1 ? "its version is not of the form 1.N"
                                      : hook(base, minor, runtime);
    entry->refusal = refusal ? intern_text(refusal) : 0;
    if (refusal) storage_mark(STATUS_USED);
    if (!refusal) arena_hook(m);
    if (!refusal) kernels_hook(m);
}
