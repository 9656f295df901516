/* Reads the loader's list of libraries without endangering a fork. */
#pragma once

#include <link.h>

void loader_start(void);

/* As dl_iterate_phdr, which `visit` may itself call. */
int loader_visit(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context);
