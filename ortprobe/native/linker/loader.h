/* Reads the loader's list of libraries without endangering a fork. */
#pragma once

#include <link.h>

void loader_start(void);

/* As dl_iterate_phdr, which `visit` may itself call. */
int loader_visit(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context);

/* The last step of a library's relocation makes its RELRO pages read-only, if it has any. */
typedef enum { RELRO_NONE, RELRO_WRITABLE, RELRO_PROTECTED } relro_state;
relro_state loader_relro(const struct dl_phdr_info *info);
