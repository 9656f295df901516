/* The table of mappings, descriptors, threads, libraries and arena regions. They are few and each costs a system
 * call, so one shard serves them all. */
#pragma once

#include "ledger/hash_table.h"
#include "ledger/thread.h"

#define SYSTEM sizeof(system_record)

INLINE u64 system_key(u8 kind, word number) { return (u64)kind << SYSTEM_KIND_SHIFT | number; }
INLINE u8 system_kind(const system_record *r) { return (u8)(~r->key >> SYSTEM_KIND_SHIFT); }
INLINE word system_number(const system_record *r) { return ~r->key << 8 >> 8; }

/* A vfork child shares the parent's memory, and must not close the parent's books. */
bool system_recording(void);

/* `record` brings size, extra and path. */
void system_add(u8 kind, word number, system_record *record, creation created);
void system_remove(u8 kind, word number);

/* While the lock is held, hooks pass through on this thread: a signal handler may close a descriptor. */
shard *system_lock(void);
void system_unlock(void);
/* Both keep the series of the record's site. */
void system_store(u64 key, const system_record *record);
void system_end(system_record *record);

void system_read_path(int fd, system_record *record);
