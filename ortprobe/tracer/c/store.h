/* The ledger's memory: a file that outlives the process, or private pages.
 * When it cannot grow, the ledger is marked full, recording stops and the program goes on. */
#pragma once

#include "layout.h"

extern ledger_header *ledger;

/* Open while recording. The kernel clears it in every forked child, also one that skips atfork handlers. */
extern union gate {
    bool open;
    u8 page[4096];
} gate;

/* `directory` is NULL for private pages. */
bool store_open(const char *directory);
bool store_is_file(void);
/* Whether the kernel can clear the gate. */
bool store_closes_at_fork(void);
/* `error` is an errno, or 0 for a stated limit. */
void store_give_up(int error);
void store_mark(u32 status);

/* Makes the log usable up to `end` bytes from the header. Callers take turns. */
bool store_reserve_log(size_t end);

/* Zeroed pages for a shard; `*page` is their place in the file. */
void *store_map(size_t bytes, u32 *page);
void store_unmap(void *memory, size_t bytes, u32 page);

/* Zeroed private pages outside the ledger, or NULL. */
void *store_private(size_t bytes);

/* In a forked child: takes a private copy of the log, with no records; then makes that a ledger of its own. */
bool store_detach(void);
void store_restart(void);

/* For system calls made under a lock or inside malloc: keeps errno, and holds off pthread_cancel. */
typedef struct {
    int error, cancellation;
} disturbance;

disturbance store_hush(void);
void store_unhush(const disturbance *saved);
#define UNDISTURBED ON_LEAVING(store_unhush) UNUSED const disturbance undisturbed = store_hush()

INLINE void *entry_at(u32 id) { return (char *)ledger + (size_t)id * LOG_UNIT; }
