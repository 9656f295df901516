/* The ledger's log: each distinct text, module and site is stored once and named by an id.
 * Every function returns 0 when the ledger is full. */
#pragma once

#include "ledger/storage.h"

/* `prepare` fills in the state of a new entry before anyone else can see it. */
u32 intern_entry(u16 type, u16 state_size, const void *key, u32 key_size, void (*prepare)(u32 id, void *context),
                 void *context);
/* An entry that is never looked up by its bytes. */
u32 intern_append(u16 type, const void *bytes, u32 size);

u32 intern_text(const char *text);
u32 intern_module(const char *path, u32 flags);

/* The index of a handle type, which is added if it is new. */
u8 intern_type(const char *resource, const char *release);

/* In a forked child: takes over the parent's entries, without their counts. */
void intern_adopt(void);

/* Nothing is added to the log between these two. */
void intern_lock(void);
void intern_unlock(void);
/* With the log locked. */
void intern_visit_sites(void (*visit)(site *));

INLINE site *site_at(u32 id) { return entry_at(id); }
INLINE const site_key *key_of(u32 id) { return (const site_key *)(site_at(id) + 1); }
INLINE bool site_is_counted(const site_key *key) {
    return key->kind == SITE_HANDLE || key->kind >= SITE_DOUBLE_RELEASE;
}
