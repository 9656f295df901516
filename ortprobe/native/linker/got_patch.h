/* The import hook: points libraries' imports of chosen functions at stubs.
 *
 * Each import keeps the very function that the loader gave or would give it, so symbol versions, allocator
 * replacements and RTLD_DEEPBIND are unaffected. */
#pragma once

#include "linker/modules.h"
#include "linker/stubs.h"

enum {
    HOOK_NOT_IN_PYTHON = 1,     /* Python's own calls are of no interest */
    HOOK_NOT_IN_ALLOCATORS = 2, /* an allocator's mappings are counted as the blocks that it hands out */
    HOOK_ONLY_IN_RUNTIMES = 4,
    HOOK_NOT_IN_VENDORS = 8, /* what a vendor's library makes for itself belongs to its own handles */
    HOOK_BY_DLSYM = 16,      /* also when the function is looked up by name */
    HOOK_DEFINES_VENDOR = 32,
    HOOK_TELLS_OWNER = 64,      /* the stub's data gets IMPORTER_OWNED where that is so */
    HOOK_TELLS_OPERATORS = 128, /* the same for IMPORTER_SHARES_OPERATORS */
    HOOK_NOT_IN_SYSTEM = 256,   /* the C and C++ runtimes' own calls are of no interest */
    HOOK_TELLS_PYTHON = 512,    /* the stub's data gets IMPORTER_PYTHON where that is so */
};

enum {
    IMPORTER_OWNED = 1,
    IMPORTER_SHARES_OPERATORS = 2, /* it imports `new` or `delete`, so it has no private ones built on malloc */
    IMPORTER_PYTHON = 16,          /* it is the interpreter, or an extension that holds no ORT */
    IMPORTER_BITS = 2,
};

/* Before the first scan, or under libraries_lock(). The first hook for a name wins. One without a handler
 * only makes room for imports_add_for_clients(). */
bool imports_add(const char *name, route how, word data, u32 flags);

/* A second hook on the same import, for modules with MODULE_CLIENT. It goes in front of the first, if there is one,
 * and gets the same data. Only before the first scan. */
void imports_add_for_clients(const char *name, frame_handler handler);

/* Applies the hooks that this library has not seen yet. */
void imports_patch(module *m);

/* False for a library that was loaded anew at the same address. One whose imports someone else has changed is
 * patched again. */
bool imports_survive(module *m);

/* The function that the library's calls of `name` reach, behind any hook. 0 if they are not bound yet. */
word imports_bound_to(const module *m, const char *name);

bool imports_wanted_by_dlsym(const char *name);
/* What dlsym() should give the library at `pc` in place of `function`. */
word imports_wrap(const char *name, word function, word pc);
