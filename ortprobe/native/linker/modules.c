#include "linker/modules.h"

module modules[MAX_MODULES];
size_t module_count;
bool modules_have_new_caller;
u16 module_hints[1024];

bool module_covers(const module *m, word address) {
    if (address >= OBSERVE(m->end) || address < m->start) return false;
    for (size_t i = 0; i < LENGTH(m->ranges); i++)
        if (address - m->ranges[i].start < m->ranges[i].size) return true;
    return false;
}

module *module_search(word address) {
    size_t count = OBSERVE(module_count);
    for (module *m = modules; m < modules + count; m++)
        if (module_covers(m, address)) {
            STORE(module_hints[(address >> 16) % LENGTH(module_hints)], (u16)(m - modules));
            return m;
        }
    return NULL;
}
