/* The hooks on mappings, descriptors and threads. */
#pragma once

#include "calls/call_context.h"
#include "ledger/os_table.h"
#include "linker/got_patch.h"

/* Whether the caller's descriptors and mappings are recorded. `is_file`: it has a path. */
INLINE bool system_wanted(word importer, bool is_file, u16 *traits) {
    /* What a program opens before its first call to ORT is its own start-up. */
    bool anyones = watching && is_file && LOAD(site_at(ledger->any_call)->ticks);
    *traits = anyones ? 0 : TRAIT_UNLESS_PYTHONS;
    return anyones || working_for_runtime() || importer & IMPORTER_OWNED;
}

void mappings_start(void);
void descriptors_start(void);
/* Drops descriptors that were closed by a bare system call. */
void descriptors_verify(void);
void pthreads_start(void);
