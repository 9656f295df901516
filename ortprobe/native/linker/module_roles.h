/* Adds libraries to the list of modules, and works out the role of each. */
#pragma once

#include "linker/modules.h"

/* These change the list, and are for library_watch.c and what it calls. */
module *module_known(const struct dl_phdr_info *info);
module *module_add(const struct dl_phdr_info *info, bool loaded_by_runtime);
void module_remove(module *m);

/* Whether its heap is to be recorded once it has called the API. */
bool module_can_be_client(const module *m);

void module_add_flags(module *m, u32 flags);
void module_path(const module *m, char *out, size_t room);
