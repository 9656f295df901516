/* Notes the process's memory at moments that a watcher would miss: a peak can be over in a millisecond.
 *
 * A moment has what the kernel says, in the header, and each site's and each model's amount, beside its live one. */
#pragma once

#include "ledger/heap_table.h"

/* Also in a forked child. Growth is measured from the first session on only where `notes_ready`. */
void moments_start(bool notes_ready);

/* The tracer begins, which is as ORT is loaded. */
void moments_note_beginning(void);
/* A session is ready. Only the first time counts. */
void moments_note_ready(void);
/* Forgets the peak so far. A ledger that is no file has its peaks noted only from here on. */
void moments_restart_peak(void);

/* What malloc holds free. It takes time in proportion to the free chunks. */
u64 moments_malloc_free(void);

/* `packed` is the record of the block that is about to be freed, or 0. */
void moments_look_for_peak(word address, u64 packed);

/* This block has left its site's amount, and is about to be freed. Memory falls only as blocks are freed, so a
 * look after every few megabytes finds each peak. */
INLINE void moments_before_free(word address, u64 packed) {
    enum { BYTES_BETWEEN_LOOKS = 2 << 20 };
    self.freed += block_size(packed) * block_weight(packed);
    if (UNLIKELY(self.freed >= BYTES_BETWEEN_LOOKS)) moments_look_for_peak(address, packed);
}
