/* The ledger's memory: a file that outlives the process, or private pages.
 * When it cannot grow, the ledger is marked full and the program goes on. Growing needs no descriptor and no
 * permission, since programs run out of the one and drop the other. */
#pragma once

#include "arch/arch.h"
#include "ledger/format.h"

extern ledger_header *ledger;

/* Open while recording. The kernel clears it in every forked child, also one that skips atfork handlers. */
extern union gate {
    bool open;
    u8 page[LARGEST_PAGE];
} gate;

/* `directory` is NULL for private pages. */
bool storage_open(const char *directory);
bool storage_is_file(void);
/* Whether this process has called any ORT. */
bool storage_is_used(void);
/* Whether the kernel can clear the gate. */
bool storage_closes_at_fork(void);
/* `error` is an errno, or 0 for a stated limit. */
void storage_give_up(int error);
/* The same where the tables can no longer be trusted: all recording ends. */
void storage_stop(int error);
INLINE bool storage_is_full(void) { return LOAD(ledger->status) & STATUS_FULL; }
const char *storage_folder(void);
void storage_mark(u32 status);

/* Makes the log usable up to `end` bytes from the header. Callers take turns. */
bool storage_reserve_log(size_t end);

/* Zeroed pages for a shard; `*page` is their place in the file. */
void *storage_map(size_t bytes, u32 *page);
void storage_unmap(void *memory, size_t bytes, u32 page);

/* Zeroed private pages outside the ledger, or NULL. */
void *storage_private(size_t bytes);

/* In a forked child: takes a private copy of the log, with no records; then makes that a ledger of its own. */
bool storage_detach(void);
void storage_restart(void);

/* For attach.h. From the first call on, the ledger is private and the gate closed unless the two functions below say
 * otherwise, also in a forked child. While `preparing`, libraries are hooked although the gate is closed. */
void storage_set_preparing(bool preparing);
bool storage_is_preparing(void);
bool storage_is_for_attaching(void);
/* To a new file in `directory`, or with NULL to private pages. The tables must be empty and locked. */
bool storage_move(const char *directory);
void storage_set_gate(bool open);

/* For system calls made under a lock or inside malloc: keeps errno, and holds off pthread_cancel. */
typedef struct {
    int error, cancellation;
} errno_and_cancel_state;

errno_and_cancel_state save_errno_and_cancel_state(void);
void restore_errno_and_cancel_state(const errno_and_cancel_state *saved);
#define KEEP_ERRNO_AND_DEFER_CANCEL                                                                                    \
    ON_LEAVING(restore_errno_and_cancel_state)                                                                         \
    UNUSED const errno_and_cancel_state saved_state = save_errno_and_cancel_state()

INLINE void *entry_at(u32 id) { return (char *)ledger + (size_t)id * LOG_UNIT; }
