/* Handles: who made each, whether it is still the caller's, and whether a call on it is certainly wrong.
 *
 * The record of a released handle accuses only if the heap
 * hooks saw the block end and no block has taken its place. An unknown pointer is never an error. */
#pragma once

#include "calls/call_context.h"
#include "ledger/handle_table.h"

/* `size` is a block's requested size, or 0 if that is not known. `maybe_seen`: a nested call made handles. */
void handles_create(creation of_call, u8 type, u64 key, u64 size, bool maybe_seen);
/* The same, for less, with no size and no nested call. */
void handles_create_object(creation of_call, u8 type, word address);
void handles_borrow(call *c, u8 type, word address, bool is_static);
/* ORT has taken it over. */
void handles_give(call *c, word address);
/* A callback has returned it to ORT, which may or may not free it. */
void handles_return(word address);

/* Returns false if the release is certainly invalid; it has been reported and must not be forwarded. */
bool handles_release(call *c, u8 type, word address, bool may_accuse);
/* Ends a handle about which no accusations are made. */
void handles_end(u64 key);

/* Checks an argument. Returns what is known of it if it is live, else NULL. */
const checked_handle *handles_use(call *c, u8 type, word address, checked_handle *room);

/* The code at `pc` frees this block. If that is certainly no way to end the handle in it, returns the handle's site,
 * and keeps an excused record to stand for all that was never destroyed. `mismatched`: it is no way to end the block.
 */
u32 handles_abandon(word address, word pc, bool mismatched);

/* From the heap hooks; `pc` is the freeing code, 0 if unknown. */
void handles_block_freed(word address, word pc);
