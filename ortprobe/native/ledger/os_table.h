/* The table of arenas, mappings, descriptors, threads and libraries. They are few and each costs a system
 * call, so one shard serves them all. */
#pragma once

#include "calls/call_context.h"
#include "ledger/hash_table.h"

#define SYSTEM sizeof(system_record)

INLINE u64 system_key(u8 kind, word number) { return (u64)kind << 56 | number; }
INLINE u8 system_kind(const system_record *r) { return (u8)(~r->key >> 56); }
INLINE word system_number(const system_record *r) { return ~r->key << 8 >> 8; }

/* A vfork child shares the parent's memory, and must not close the parent's books. */
bool system_recording(void);

/* Whether the caller's descriptors and mappings are recorded. `is_file`: it has a path. */
bool system_wanted(word importer, bool is_file, u16 *traits);

/* `record` brings size, extra and path. */
void system_add(u8 kind, word number, system_record *record, creation created);
void system_remove(u8 kind, word number);

/* While the lock is held, hooks pass through on this thread: a signal handler may close a descriptor. */
shard *system_lock(void);
void system_unlock(void);
void system_store(u64 key, const system_record *record);
void system_end(system_record *record);

void system_read_path(int fd, system_record *record);

void mappings_start(void);
void descriptors_start(void);
/* Drops descriptors that were closed by a bare system call. */
void descriptors_verify(void);
void pthreads_start(void);
