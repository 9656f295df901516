#include "ledger/os_table.h"

#include "ledger/series.h"
#include <stdio.h>
#include <unistd.h>

bool system_recording(void) { return recording() && !self.allocating && (u32)getpid() == ledger->pid; }

shard *system_lock(void) {
    self.busy++;
    spin_lock(&ledger->system->lock);
    return ledger->system;
}

void system_unlock(void) {
    spin_unlock(&ledger->system->lock);
    self.busy--;
}

/* A region is counted as the heap block that it is. */
static bool is_counted(const system_record *record) { return system_kind(record) != SITE_ARENA; }

void system_store(u64 key, const system_record *record) {
    system_record *slot = table_prepare(ledger->system, SYSTEM, key);
    if (!slot) return;
    if (slot->key && is_counted(slot)) series_remove(slot->site, 1, slot->size, slot->tick);
    memcpy(&slot->size, &record->size, SYSTEM - sizeof slot->key);
    table_commit(ledger->system, slot, key);
    if (is_counted(slot)) series_add(slot->site, 1, slot->size);
}

void system_end(system_record *record) {
    if (is_counted(record)) series_remove(record->site, 1, record->size, record->tick);
    table_remove(ledger->system, SYSTEM, record);
}

void system_add(u8 kind, word number, system_record *record, creation created) {
    if (!created.site) return;
    record->site = created.site;
    record->tick = created.tick;
    record->epoch = LOAD(ledger->epoch);
    system_lock();
    system_store(system_key(kind, number), record);
    system_unlock();
}

void system_remove(u8 kind, word number) {
    system_record *found = table_find(system_lock(), SYSTEM, system_key(kind, number));
    if (found) system_end(found);
    system_unlock();
}

void system_read_path(int fd, system_record *record) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, record->path, sizeof record->path - 1);
    record->path[length > 0 ? length : 0] = 0;
}
