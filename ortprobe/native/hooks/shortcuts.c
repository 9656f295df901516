#include "hooks/shortcuts.h"

#include <string.h>

#include "linker/elf_image.h"
#include "linker/got_patch.h"

struct shortcuts shortcuts;

/* A program may replace any operator, so each step is taken from the library's own imports. */
static void follow(const module *m) {
    word plain_new = image_defines(m, "_Znwm"), plain_delete = image_defines(m, "_ZdlPv"), found;
    if (!shortcuts.malloc && plain_new && (found = imports_bound_to(m, "malloc"))) {
        STORE(shortcuts.malloc, found);
        PUBLISH(shortcuts.plain_new, plain_new);
    }
    if (!shortcuts.free && plain_delete && (found = imports_bound_to(m, "free"))) {
        STORE(shortcuts.free, found);
        PUBLISH(shortcuts.plain_delete, plain_delete);
        PUBLISH(shortcuts.aligned_delete, image_defines(m, "_ZdlPvSt11align_val_t"));
    }
    if (!shortcuts.sized_delete && plain_delete && shortcuts.plain_delete == plain_delete &&
        imports_bound_to(m, "_ZdlPv") == plain_delete)
        PUBLISH(shortcuts.sized_delete, image_defines(m, "_ZdlPvm"));
}

void shortcuts_find(void) {
    if (shortcuts.plain_new && shortcuts.sized_delete) return;
    /* valgrind replaces the operators where they stand, and checks that each block is freed in the way it was made. */
    FOR_EACH_MODULE(m)
        if (strstr(m->name, "/vgpreload_")) return;
    /* The loader never unloads libstdc++, because it has unique symbols; nor what its imports are bound to. */
    FOR_EACH_MODULE(m)
        if (strstr(m->name, "/libstdc++.so.6")) return follow(m);
}
