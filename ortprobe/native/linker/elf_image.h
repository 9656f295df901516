/* Reads and patches a loaded ELF image, without calling the loader and so without its lock. */
#pragma once

#include "linker/modules.h"

/* Fills in what the program headers say, and returns the image's end. */
word image_read(module *m, const struct dl_phdr_info *info);

/* The address of a function that the image exports, or 0. */
word image_defines(const module *m, const char *name);
/* Whether it imports a symbol that begins with `prefix`. */
bool image_imports(const module *m, const char *prefix);

/* The segment's PF_ flags at `address` as they stand after relocation; 0 outside every library. */
u32 image_access(word address);

/* Stores one word, in read-only pages too. */
bool image_write(word *where, word value);
typedef struct {
    word *where, value;
} image_patch;
/* The same for many words of one segment, in ascending order, with one change of protection. */
void image_write_all(const image_patch *patches, size_t count);
/* Overwrites code. */
bool image_write_code(void *where, const void *code, size_t size);
/* In a forked child. */
void image_restart(void);
